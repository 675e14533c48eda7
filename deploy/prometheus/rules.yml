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
