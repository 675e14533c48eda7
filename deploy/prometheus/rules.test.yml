rule_files: [rules.yml]

tests:
  - name: the autoscaler sees the wait, then 0 when idle, then nothing when blind
    interval: 1m
    input_series:
      - { series: 'vivad_queue_seconds_bucket{role="speech", le="1"}', values: 0+10x5 50x5 }
      - { series: 'vivad_queue_seconds_bucket{role="speech", le="+Inf"}', values: 0+10x5 50x5 }
      - { series: vivad_open_interviews, values: 3x10 stale }
    promql_expr_test:
      - expr: round(100 * vivad:speech_queue_seconds:p95)
        eval_time: 5m
        exp_samples: [{ value: 95 }]
      - expr: round(100 * vivad:speech_queue_seconds:p95)
        eval_time: 10m
        exp_samples: [{ value: 0 }]
      - expr: vivad:speech_queue_seconds:p95
        eval_time: 20m
        exp_samples: []

  - name: one ready replica is enough, and one with a role missing is not
    interval: 1m
    input_series:
      - { series: 'vivad_ready{instance="a", role="llm"}', values: 1x5 stale }
      - { series: 'vivad_ready{instance="b", role="llm"}', values: 0x10 }
      - { series: 'vivad_ready{instance="b", role="speech"}', values: 1x10 }
    alert_rule_test:
      - { alertname: VivadDown, eval_time: 5m, exp_alerts: [] }
      - alertname: VivadDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: No replica that Prometheus can reach has all its roles ready. }
