# One replica on one GPU, with Prometheus and Grafana. docs/deploy.md says how to make ./secrets.
name: vivad

x-confined: &confined
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: { driver: local }

services:
  vivad:
    <<: *confined
    image: vivad:${VIVAD_TAG:-local}
    build: { context: .., dockerfile: deploy/Dockerfile }
    ports:
      - ${VIVAD_PUBLISH:-127.0.0.1}:50051:50051
      - ${VIVAD_PUBLISH:-127.0.0.1}:8080:8080
    environment: [HF_TOKEN, VIVAD_LOG]
    volumes:
      # The folder, not the file: an editor replaces the file, and a mount of the old one would not follow.
      - ./config:/etc/vivad:ro
      - models:/models
    secrets:
      - { source: api_keys, target: /run/keys/api_keys }
      - { source: admin_keys, target: /run/keys/admin_keys }
    ulimits: { core: 0 } # a core dump would hold audio and prompts
    stop_grace_period: 45s
    healthcheck:
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8080/readyz"]
      interval: 10s
      start_period: 30m # the first start downloads the models
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    secrets:
      - { source: metrics_key, target: /run/keys/metrics_key }

  grafana:
    <<: *confined
    image: grafana/grafana:12.2.1
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /run/secrets/grafana_password
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/vivad.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/vivad.yml:ro
      - ./grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/vivad.yml:ro
      - ./grafana/vivad.json:/etc/grafana/dashboards/vivad.json:ro
      - grafana:/var/lib/grafana
    tmpfs: [/tmp]
    secrets: [grafana_password]

volumes:
  models:
  prometheus:
  grafana:

secrets:
  api_keys: { file: secrets/api_keys }
  admin_keys: { file: secrets/admin_keys }
  metrics_key: { file: secrets/metrics_key }
  grafana_password: { file: secrets/grafana_password }
