# `page` needs a person now. `warning` can wait for the morning.
groups:
  - name: slime-run
    rules:
      - alert: SlimeRunStalled
        # For ten times its slowest recent step, and at least 15 minutes. Before the first step, an hour.
        expr: |
          time() - slime_run_progress_timestamp_seconds
            > (clamp_min(10 * max_over_time(slime_run_step_duration_seconds[6h]), 900) or slime_run_exact * 0 + 3600)
          and ignoring (state) slime_run_state{state="finished"} == 0
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} has trained on no rollout for {{ $value | humanizeDuration }}"

      - alert: SlimeRunCrashLooping
        # Faults need a cure at least twice as often as it finishes rollouts.
        expr: |
          slime_run_fault_detection_seconds_count - min_over_time(slime_run_fault_detection_seconds_count[30m])
            >= clamp_min(2 * (slime_run_rollouts_trained - min_over_time(slime_run_rollouts_trained[30m])), 5)
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} has had {{ $value }} faults in 30 minutes, with little progress"

      - alert: SlimeRunFailed
        # The launcher exits once it has been scraped, so this looks back. A resume ends it.
        expr: last_over_time(slime_run_state{state="failed"}[12h]) == 1
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} has stopped with a diagnosis. See `slime-run status`"

      - alert: SlimeRunVanished
        expr: |
          up == 0 and on (job, instance)
            last_over_time(slime_run_state{state=~"starting|running|recovering"}[12h]) == 1
        for: 15m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} was killed or preempted, and has not been resumed"

      - alert: SlimeRunCheckpointTooOld
        # Four times the default of checkpoint.max_seconds.
        expr: slime_run_checkpoint_age_seconds > 7200 and ignoring (state) slime_run_state{state="running"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The newest checkpoint of {{ $labels.instance }} is {{ $value | humanizeDuration }} old"

      - alert: SlimeRunManyGroupsSetAside
        expr: |
          increase(slime_run_groups_set_aside_total[1h]) / increase(slime_run_groups_total[1h]) > 0.02
          and increase(slime_run_groups_set_aside_total[1h]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the groups of {{ $labels.instance }} get no score"

      - alert: SlimeRunDescriptorsNearlyOut
        expr: slime_run_open_fds / slime_run_max_fds > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.role }} {{ $labels.index }} of {{ $labels.instance }} is nearly out of descriptors"

      - alert: SlimeRunDiskNearlyFull
        expr: slime_run_disk_free_bytes / slime_run_disk_size_bytes < 0.05
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "The checkpoints' disk of {{ $labels.instance }} has {{ $value | humanizePercentage }} free"
