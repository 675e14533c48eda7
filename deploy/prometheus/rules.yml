groups:
  - name: autoscaling
    rules:
      # 0 while the replicas are idle. Absent while none can be scraped, so that the autoscaler holds still.
      - record: vivad:speech_queue_seconds:p95
        expr: |
          histogram_quantile(0.95, sum by (le) (rate(vivad_queue_seconds_bucket{role="speech"}[2m]))) >= 0
          or 0 * sum(vivad_open_interviews)
      - record: vivad:open_interviews:sum
        expr: sum(vivad_open_interviews)

  - name: alerts
    rules:
      - alert: VivadDown
        expr: absent(min by (instance) (vivad_ready) == 1)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No replica that Prometheus can reach has all its roles ready.
      - alert: VivadReplicaUnreachable
        expr: up{job="vivad"} == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is down, or refuses Prometheus's key."
      - alert: VivadSlowAnswers
        expr: histogram_quantile(0.95, sum by (le) (rate(vivad_answer_wait_seconds_bucket[5m]))) > 2
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: One answer in twenty waits more than 2 s for its transcript.
      - alert: VivadOverloaded
        expr: sum(rate(vivad_refusals_total{cause="overloaded"}[2m])) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Calls or interviews are being refused for lack of room. Add a replica.
      - alert: VivadRoleUnhealthy
        expr: vivad_healthy == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "The {{ $labels.role }} role of {{ $labels.instance }} is loaded, but keeps failing. Read its log."
      - alert: VivadReloadFailed
        expr: vivad_last_reload_successful == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} still serves its old adapters. `vivad status` says why the reload failed."
      - alert: VivadKernelFallback
        expr: vivad_kernel_fallback == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The {{ $labels.role }} role of {{ $labels.instance }} runs on slower kernels. `vivad status` says why."
      - alert: VivadSlowFirstToken
        expr: histogram_quantile(0.95, sum by (le, adapter) (rate(vivad_time_to_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "With {{ $labels.adapter }}, one generation in twenty waits more than 5 s for its first token."
      - alert: VivadSlowGeneration
        expr: histogram_quantile(0.95, sum by (le, adapter) (rate(vivad_generation_seconds_bucket[5m]))) > 60
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "With {{ $labels.adapter }}, one generation in twenty takes more than 60 s."
      - alert: VivadPreempting
        expr: 60 * rate(vivad_preemptions_total[5m]) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps preempting generations for lack of KV cache. Add a replica."
      - alert: VivadUnreadAudio
        expr: increase(vivad_unread_audio_seconds_total[15m]) > 10
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} could not read more than 10 s of audio in 15 minutes. Check the recorder."
