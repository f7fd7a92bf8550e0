# Valkey, as the store of events for live features. While it is down, the servers answer from the state they have.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ctrflow-store
  labels: &labels {app.kubernetes.io/component: store}
spec:
  replicas: 1 # a second one would be a separate store
  serviceName: ctrflow-store
  podManagementPolicy: Parallel # so that a pod that cannot start is replaced once its manifest is corrected
  selector: {matchLabels: *labels}
  template:
    metadata: {labels: *labels}
    spec:
      terminationGracePeriodSeconds: 30
      containers:
        - name: store
          image: valkey/valkey:9
          # It syncs each event to disk before it answers. The settings come on stdin, to keep the password out of `ps`.
          command:
            - sh
            - -c
            - |
              exec valkey-server - <<END
              bind 0.0.0.0
              port 6379
              dir /data
              requirepass "$REDISCLI_AUTH"
              appendonly yes
              appendfsync always
              save ""
              END
          ports: [{name: valkey, containerPort: 6379}]
          env: # valkey-cli reads the password from this variable
            - {name: REDISCLI_AUTH, valueFrom: {secretKeyRef: {name: ctrflow, key: STORE_PASSWORD}}}
          livenessProbe: # Valkey listens while it reads its log back, so a long start is not cut short
            tcpSocket: {port: valkey}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe: # -e makes an error, such as LOADING, fail the command
            exec: {command: [valkey-cli, -e, -p, "6379", ping]}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 2Gi}
            limits: {cpu: "2", memory: 2Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts: [{name: data, mountPath: /data}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 10Gi}}}
---
apiVersion: v1
kind: Service
metadata:
  name: ctrflow-store
  labels: &labels {app.kubernetes.io/component: store}
spec:
  selector: *labels
  ports: [{name: valkey, port: 6379, targetPort: valkey}]
