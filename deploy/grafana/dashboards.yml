apiVersion: 1
providers:
  - { name: vivad, type: file, options: { path: /etc/grafana/dashboards } }
