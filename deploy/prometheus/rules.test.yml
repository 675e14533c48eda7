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

  - name: a role that stays unhealthy alerts, and one that recovers does not
    interval: 1m
    input_series:
      - { series: 'vivad_healthy{instance="a", role="llm"}', values: 1 0x10 }
      - { series: 'vivad_healthy{instance="a", role="speech"}', values: 1x3 0 1x6 }
    alert_rule_test:
      - { alertname: VivadRoleUnhealthy, eval_time: 2m, exp_alerts: [] }
      - alertname: VivadRoleUnhealthy
        eval_time: 4m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, role: llm }
            exp_annotations:
              summary: "The llm role of a is loaded, but keeps failing. Read its log."

  - name: a failed reload alerts only if its retries fail too
    interval: 1m
    input_series:
      - { series: 'vivad_last_reload_successful{instance="a"}', values: 1 0x20 }
      - { series: 'vivad_last_reload_successful{instance="b"}', values: 1 0x5 1x15 }
    alert_rule_test:
      - { alertname: VivadReloadFailed, eval_time: 6m, exp_alerts: [] }
      - alertname: VivadReloadFailed
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations:
              summary: "a still serves its old adapters. `vivad status` says why the reload failed."

  - name: only the role that fell back alerts
    interval: 1m
    input_series:
      - { series: 'vivad_kernel_fallback{instance="a", role="llm"}', values: 1x20 }
      - { series: 'vivad_kernel_fallback{instance="a", role="speech"}', values: 0x20 }
    alert_rule_test:
      - alertname: VivadKernelFallback
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, role: llm }
            exp_annotations:
              summary: "The llm role of a runs on slower kernels. `vivad status` says why."

  - name: a busy and fast base does not hide an adapter's slow first tokens
    interval: 1m
    input_series:
      - { series: 'vivad_time_to_first_token_seconds_bucket{adapter="base", le="5.0"}', values: 0+100x20 }
      - { series: 'vivad_time_to_first_token_seconds_bucket{adapter="base", le="10.0"}', values: 0+100x20 }
      - { series: 'vivad_time_to_first_token_seconds_bucket{adapter="base", le="+Inf"}', values: 0+100x20 }
      - { series: 'vivad_time_to_first_token_seconds_bucket{adapter="chat", le="5.0"}', values: 0+8x20 }
      - { series: 'vivad_time_to_first_token_seconds_bucket{adapter="chat", le="10.0"}', values: 0+10x20 }
      - { series: 'vivad_time_to_first_token_seconds_bucket{adapter="chat", le="+Inf"}', values: 0+10x20 }
    alert_rule_test:
      - { alertname: VivadSlowFirstToken, eval_time: 5m, exp_alerts: [] }
      - alertname: VivadSlowFirstToken
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, adapter: chat }
            exp_annotations:
              summary: "With chat, one generation in twenty waits more than 5 s for its first token."

  - name: a busy and fast base does not hide an adapter's slow generations
    interval: 1m
    input_series:
      - { series: 'vivad_generation_seconds_bucket{adapter="base", le="60.0"}', values: 0+100x20 }
      - { series: 'vivad_generation_seconds_bucket{adapter="base", le="120.0"}', values: 0+100x20 }
      - { series: 'vivad_generation_seconds_bucket{adapter="base", le="+Inf"}', values: 0+100x20 }
      - { series: 'vivad_generation_seconds_bucket{adapter="chat", le="60.0"}', values: 0+8x20 }
      - { series: 'vivad_generation_seconds_bucket{adapter="chat", le="120.0"}', values: 0+10x20 }
      - { series: 'vivad_generation_seconds_bucket{adapter="chat", le="+Inf"}', values: 0+10x20 }
    alert_rule_test:
      - { alertname: VivadSlowGeneration, eval_time: 5m, exp_alerts: [] }
      - alertname: VivadSlowGeneration
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, adapter: chat }
            exp_annotations:
              summary: "With chat, one generation in twenty takes more than 60 s."

  - name: steady preemption alerts, and one burst does not
    interval: 1m
    input_series:
      - { series: 'vivad_preemptions_total{instance="a"}', values: 0+3x20 }
      - { series: 'vivad_preemptions_total{instance="b"}', values: 0x11 50x8 }
    alert_rule_test:
      - { alertname: VivadPreempting, eval_time: 5m, exp_alerts: [] }
      - alertname: VivadPreempting
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations:
              summary: "a keeps preempting generations for lack of KV cache. Add a replica."

  - name: half a minute of lost audio alerts for a while, and a second does not
    interval: 1m
    input_series:
      - { series: 'vivad_unread_audio_seconds_total{instance="a"}', values: 0x15 30x30 }
      - { series: 'vivad_unread_audio_seconds_total{instance="b"}', values: 0x15 1x30 }
    alert_rule_test:
      - { alertname: VivadUnreadAudio, eval_time: 15m, exp_alerts: [] }
      - { alertname: VivadUnreadAudio, eval_time: 40m, exp_alerts: [] }
      - alertname: VivadUnreadAudio
        eval_time: 17m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations:
              summary: "a could not read more than 10 s of audio in 15 minutes. Check the recorder."
