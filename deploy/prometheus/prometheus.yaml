global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: vecreduce  # the alerts and the dashboard select this name
    static_configs:
      - targets: ["vecreduce:9464"]
    file_sd_configs:
      - files: [targets/*.yaml]  # of further servers
