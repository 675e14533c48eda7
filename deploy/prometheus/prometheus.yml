# For both Compose and Kubernetes: in each, the name `vivad` has an address for every replica.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [rules.yml]

scrape_configs:
  - job_name: vivad
    authorization:
      credentials_file: /run/keys/metrics_key
    dns_sd_configs:
      - { names: [vivad], type: A, port: 8080, refresh_interval: 10s }
