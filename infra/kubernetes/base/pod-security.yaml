# What every pod gets. Kubernetes has no such defaults for containers, so each has its own securityContext too.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: every-workload
spec:
  template:
    spec:
      automountServiceAccountToken: false
      # A Service named mlflow would otherwise set MLFLOW_PORT=tcp://..., among the programs' own variables.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
