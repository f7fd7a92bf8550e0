apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: ctrflow-traffic
  labels: {app.kubernetes.io/name: ctrflow}
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 1Gi}}
