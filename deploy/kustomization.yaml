# kubectl apply -k deploy. It stands here so that it can read haproxy.cfg and prometheus/.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: vivad

images:
  - name: vivad
    newName: registry.example.com/vivad
    newTag: 0.2.0

resources:
  - kubernetes/namespace.yaml
  - kubernetes/vivad.yaml
  - kubernetes/proxy.yaml
  - kubernetes/autoscaling.yaml

configMapGenerator:
  - name: vivad
    files: [kubernetes/models.toml]
    # A hash in the name would restart every replica for a switch of adapters.
    options: { disableNameSuffixHash: true }
  - name: vivad-proxy
    files: [haproxy.cfg]
  - name: prometheus
    files: [prometheus/prometheus.yml, prometheus/rules.yml]
