# promtool test rules: each alert fires for instance "bad", and not for "good".
rule_files: [../../configs/monitoring/alerts.yml]
evaluation_interval: 1m
tests:
  - name: stalled
    interval: 1m
    input_series:
      - {series: 'slime_run_progress_timestamp_seconds{instance="bad"}', values: 0+0x70}
      - {series: 'slime_run_progress_timestamp_seconds{instance="good"}', values: 0+60x70}
      - {series: 'slime_run_progress_timestamp_seconds{instance="slow"}', values: 0+0x70}
      - {series: 'slime_run_progress_timestamp_seconds{instance="new"}', values: 0+0x70}
      - {series: 'slime_run_step_duration_seconds{instance="bad"}', values: 30x70}
      - {series: 'slime_run_step_duration_seconds{instance="good"}', values: 30x70}
      - {series: 'slime_run_step_duration_seconds{instance="slow"}', values: 900x70}
      - {series: 'slime_run_exact{instance="new"}', values: 1x70}
      - {series: 'slime_run_state{instance="bad",state="finished"}', values: 0+0x70}
      - {series: 'slime_run_state{instance="good",state="finished"}', values: 0+0x70}
      - {series: 'slime_run_state{instance="slow",state="finished"}', values: 0+0x70}
      - {series: 'slime_run_state{instance="new",state="finished"}', values: 0+0x70}
    alert_rule_test:
      - {alertname: SlimeRunStalled, eval_time: 14m, exp_alerts: []}
      - alertname: SlimeRunStalled
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: page}
            exp_annotations: {summary: bad has trained on no rollout for 20m 0s}
    promql_expr_test:
      - {expr: 'count(ALERTS{instance="new"})', eval_time: 65m, exp_samples: [{labels: "{}", value: 1}]}

  - name: crash looping
    interval: 1m
    input_series:
      - {series: 'slime_run_fault_detection_seconds_count{instance="bad"}', values: 40+1x10}
      - {series: 'slime_run_fault_detection_seconds_count{instance="good"}', values: 40+1x10}
      - {series: 'slime_run_rollouts_trained{instance="bad"}', values: 7x10}
      - {series: 'slime_run_rollouts_trained{instance="good"}', values: 7+3x10}
    alert_rule_test:
      - {alertname: SlimeRunCrashLooping, eval_time: 3m, exp_alerts: []}
      - alertname: SlimeRunCrashLooping
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: bad, severity: page}
            exp_annotations: {summary: "bad has had 6 faults in 30 minutes, with little progress"}

  - name: failed, and long after its last scrape
    interval: 1m
    input_series:
      - {series: 'slime_run_state{instance="bad",state="failed"}', values: 0 0 1 stale}
      - {series: 'slime_run_state{instance="good",state="failed"}', values: 0 0 1 stale _x5 0}
    alert_rule_test:
      - {alertname: SlimeRunFailed, eval_time: 1m, exp_alerts: []}
      - alertname: SlimeRunFailed
        eval_time: 3h
        exp_alerts:
          - exp_labels: {instance: bad, state: failed, severity: page}
            exp_annotations: {summary: bad has stopped with a diagnosis. See `slime-run status`}

  - name: vanished
    interval: 1m
    input_series:
      - {series: 'up{instance="bad"}', values: 1 1 0+0x30}
      - {series: 'up{instance="good"}', values: 1 1 0+0x30}
      - {series: 'slime_run_state{instance="bad",state="running"}', values: 1 1 stale}
      - {series: 'slime_run_state{instance="good",state="running"}', values: 1 0 stale}
    alert_rule_test:
      - {alertname: SlimeRunVanished, eval_time: 10m, exp_alerts: []}
      - alertname: SlimeRunVanished
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: page}
            exp_annotations: {summary: "bad was killed or preempted, and has not been resumed"}

  - name: checkpoint too old
    interval: 1m
    input_series:
      - {series: 'slime_run_checkpoint_age_seconds{instance="bad"}', values: 7200+60x30}
      - {series: 'slime_run_checkpoint_age_seconds{instance="good"}', values: 0+60x30}
      - {series: 'slime_run_state{instance="bad",state="running"}', values: 1x30}
      - {series: 'slime_run_state{instance="good",state="running"}', values: 1x30}
    alert_rule_test:
      - {alertname: SlimeRunCheckpointTooOld, eval_time: 5m, exp_alerts: []}
      - alertname: SlimeRunCheckpointTooOld
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations: {summary: The newest checkpoint of bad is 2h 20m 0s old}

  - name: groups set aside
    interval: 1m
    input_series:
      - {series: 'slime_run_groups_set_aside_total{instance="bad"}', values: 0+1x70}
      - {series: 'slime_run_groups_set_aside_total{instance="good"}', values: 0+1x70}
      - {series: 'slime_run_groups_total{instance="bad"}', values: 0+10x70}
      - {series: 'slime_run_groups_total{instance="good"}', values: 0+100x70}
    alert_rule_test:
      - {alertname: SlimeRunManyGroupsSetAside, eval_time: 1m, exp_alerts: []}
      - alertname: SlimeRunManyGroupsSetAside
        eval_time: 65m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations: {summary: 10% of the groups of bad get no score}

  - name: descriptors and disk
    interval: 1m
    input_series:
      - {series: 'slime_run_open_fds{instance="bad",role="rollout",index="0"}', values: 1000x10}
      - {series: 'slime_run_open_fds{instance="good",role="rollout",index="0"}', values: 500x10}
      - {series: 'slime_run_max_fds{instance="bad",role="rollout",index="0"}', values: 1024x10}
      - {series: 'slime_run_max_fds{instance="good",role="rollout",index="0"}', values: 1024x10}
      - {series: 'slime_run_disk_free_bytes{instance="bad"}', values: 2x10}
      - {series: 'slime_run_disk_free_bytes{instance="good"}', values: 20x10}
      - {series: 'slime_run_disk_size_bytes{instance="bad"}', values: 100x10}
      - {series: 'slime_run_disk_size_bytes{instance="good"}', values: 100x10}
    alert_rule_test:
      - {alertname: SlimeRunDescriptorsNearlyOut, eval_time: 2m, exp_alerts: []}
      - {alertname: SlimeRunDiskNearlyFull, eval_time: 2m, exp_alerts: []}
      - alertname: SlimeRunDescriptorsNearlyOut
        eval_time: 8m
        exp_alerts:
          - exp_labels: {instance: bad, role: rollout, index: "0", severity: warning}
            exp_annotations: {summary: rollout 0 of bad is nearly out of descriptors}
      - alertname: SlimeRunDiskNearlyFull
        eval_time: 8m
        exp_alerts:
          - exp_labels: {instance: bad, severity: page}
            exp_annotations: {summary: The checkpoints' disk of bad has 2% free}
