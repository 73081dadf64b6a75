global:
  scrape_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: longleaf
    dns_sd_configs:
      - {names: [coordinator, worker], type: A, port: 8000}
