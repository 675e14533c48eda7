# Values for the Helm chart prometheus-community/prometheus-adapter: serves the rules named vivad:… to the autoscaler.
prometheus:
  url: http://prometheus.vivad.svc
  port: 9090
rules:
  default: false
  external:
    - seriesQuery: '{__name__=~"vivad:.+"}'
      resources: { namespaced: false }
      metricsQuery: max(<<.Series>>)
