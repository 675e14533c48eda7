# Prometheus records the two metrics, and prometheus-adapter (prometheus-adapter.values.yaml) serves them here.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: vivad
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: vivad }
  minReplicas: 2
  maxReplicas: 8 # haproxy.cfg has room for 16
  metrics:
    - type: External
      external:
        metric: { name: "vivad:speech_queue_seconds:p95" }
        target: { type: Value, value: 500m }
    # A full replica refuses interviews, which adds no wait. So scale at three quarters of max_interviews too.
    - type: External
      external:
        metric: { name: "vivad:open_interviews:sum" }
        target: { type: AverageValue, averageValue: "30" }
  behavior:
    # A replica takes minutes to load, and open interviews never move to it.
    scaleUp:
      stabilizationWindowSeconds: 60
      policies: [{ type: Pods, value: 1, periodSeconds: 300 }]
    scaleDown:
      stabilizationWindowSeconds: 1800
      policies: [{ type: Pods, value: 1, periodSeconds: 600 }]
---
apiVersion: v1
kind: Service
metadata:
  name: prometheus
spec:
  selector: { app: prometheus }
  ports:
    - { name: http, port: 9090 }
---
# It keeps two days, and loses them with its pod.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: prometheus
spec:
  selector:
    matchLabels: { app: prometheus }
  template:
    metadata:
      labels: { app: prometheus }
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        fsGroup: 65534
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: prometheus
          image: prom/prometheus:v3.5.0
          args:
            - --config.file=/etc/prometheus/prometheus.yml
            - --storage.tsdb.path=/prometheus
            - --storage.tsdb.retention.time=2d
          ports:
            - { name: http, containerPort: 9090 }
          resources:
            requests: { cpu: 100m, memory: 256Mi }
            limits: { memory: 512Mi }
          readinessProbe:
            httpGet: { path: /-/ready, port: http }
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/prometheus, readOnly: true }
            - { name: keys, mountPath: /run/keys, readOnly: true }
            - { name: data, mountPath: /prometheus }
      volumes:
        - name: config
          configMap: { name: prometheus }
        - name: keys
          secret:
            secretName: vivad-keys
            items: [{ key: metrics_key, path: metrics_key }]
        - name: data
          emptyDir: {}
