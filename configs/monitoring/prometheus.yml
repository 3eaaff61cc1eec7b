# prometheus --config.file=prometheus.yml
# To scrape from another machine, launch with metrics.host=0.0.0.0. The endpoint has no password, and no user's text.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: slime-run
    static_configs:
      - targets: ["127.0.0.1:9400"]
