# The workloads. They read the ConfigMaps ctrflow-settings and ctrflow-pipelines, and the Secret ctrflow.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [namespace.yaml, server.yaml, worker.yaml, store.yaml, network-policies.yaml]
labels:
  - pairs: {app.kubernetes.io/name: ctrflow}
    includeSelectors: true
patches:
  - {path: pod-security.yaml, target: {kind: StatefulSet}}
