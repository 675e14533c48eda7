# The replicas. The autoscaler sets their number.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vivad
spec:
  selector:
    matchLabels: { app: vivad }
  # An update needs no spare GPU.
  strategy:
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  # The proxy finds a new replica through the cluster's DNS cache before the next one stops.
  minReadySeconds: 45
  progressDeadlineSeconds: 3600
  template:
    metadata:
      labels: { app: vivad }
    spec:
      # linger_seconds and drain_seconds of models.toml, and a margin.
      terminationGracePeriodSeconds: 1860
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: vivad
          image: vivad
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: { name: vivad-keys, key: hf_token, optional: true }
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: http, containerPort: 8080 }
          resources:
            requests: { cpu: "3", memory: 8Gi }
            limits: { nvidia.com/gpu: 1, memory: 12Gi }
          # /healthz passes while the models download and load; /readyz does not.
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
            timeoutSeconds: 3
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            # No subPath: such a mount never sees a changed ConfigMap.
            - { name: config, mountPath: /etc/vivad, readOnly: true }
            - { name: keys, mountPath: /run/keys, readOnly: true }
            - { name: models, mountPath: /models }
      volumes:
        - name: config
          configMap: { name: vivad }
        - name: keys
          secret:
            secretName: vivad-keys
            items:
              - { key: api_keys, path: api_keys }
              - { key: admin_keys, path: admin_keys }
        - name: models
          persistentVolumeClaim: { claimName: vivad-models }
---
# Models and adapters, shared by all replicas. They lock a file while they download it.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: vivad-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: { storage: 30Gi }
---
# For the proxy, which takes a new address to be ready until its first check.
apiVersion: v1
kind: Service
metadata:
  name: vivad-ready
spec:
  clusterIP: None
  selector: { app: vivad }
  ports:
    - { name: grpc, port: 50051 }
    - { name: http, port: 8080 }
---
# For Prometheus, which also watches the replicas that are loading or stopping.
apiVersion: v1
kind: Service
metadata:
  name: vivad
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app: vivad }
  ports:
    - { name: http, port: 8080 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: vivad
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: vivad }
