# What callers use. A Service alone balances connections, so one backend's calls would all reach one replica.
apiVersion: v1
kind: Service
metadata:
  name: vivad-proxy
spec:
  selector: { app: vivad-proxy }
  ports:
    - { name: grpc, port: 50051 }
    - { name: http, port: 8080 }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vivad-proxy
spec:
  replicas: 2
  selector:
    matchLabels: { app: vivad-proxy }
  template:
    metadata:
      labels: { app: vivad-proxy }
    spec:
      # The image stops with SIGUSR1, on which HAProxy finishes its open streams.
      terminationGracePeriodSeconds: 1860
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 99
        runAsGroup: 99
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app: vivad-proxy }
      containers:
        - name: haproxy
          image: haproxy:3.2
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: { fieldPath: metadata.namespace }
            - name: VIVAD_REPLICAS
              value: vivad-ready.$(NAMESPACE).svc.cluster.local
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: http, containerPort: 8080 }
          resources:
            requests: { cpu: 250m, memory: 128Mi }
            limits: { memory: 1Gi }
          readinessProbe:
            tcpSocket: { port: http }
            initialDelaySeconds: 5 # time to find the replicas
          lifecycle:
            preStop:
              sleep: { seconds: 5 } # time to leave the Service
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /usr/local/etc/haproxy, readOnly: true }
      volumes:
        - name: config
          configMap: { name: vivad-proxy }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: vivad-proxy
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: vivad-proxy }
