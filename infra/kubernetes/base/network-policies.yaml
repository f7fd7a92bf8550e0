# Only the server and the worker may connect to the store.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ctrflow-store
spec:
  podSelector: {matchLabels: {app.kubernetes.io/component: store}}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {matchLabels: {app.kubernetes.io/component: server}}
        - podSelector: {matchLabels: {app.kubernetes.io/component: worker}}
      ports: [{port: valkey}]
---
# No pod may connect to the worker. Its probes come from its node, which no policy shuts out.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ctrflow-worker
spec:
  podSelector: {matchLabels: {app.kubernetes.io/component: worker}}
  policyTypes: [Ingress]
