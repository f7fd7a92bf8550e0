# The model server. It is a StatefulSet so that each pod keeps its host name and its volume. The volume holds the
# history of requests, and the last version that served, with which the pod can start while MLflow is down.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ctrflow-server
  labels: &labels {app.kubernetes.io/component: server}
spec:
  replicas: 2
  serviceName: ctrflow-server-pods
  podManagementPolicy: Parallel # no pod is ready before there is a champion, so none may wait for another
  selector: {matchLabels: *labels}
  template:
    metadata: {labels: *labels}
    spec:
      terminationGracePeriodSeconds: 45 # the 5 s of preStop, and the 30 s that the server gives its workers to end
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: *labels}
      initContainers:
        # Every account may write to an emptyDir, and ctrflow keeps no compiled code in such a folder.
        - name: private-folders
          image: ctrflow-serving
          command: [mkdir, -p, -m, "700", /scratch/home, /scratch/tmp]
          volumeMounts: [{name: scratch, mountPath: /scratch}]
          resources:
            requests: {cpu: 100m, memory: 64Mi}
            limits: {cpu: 100m, memory: 64Mi}
          securityContext: &locked
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      containers:
        - name: server
          image: ctrflow-serving
          command: [ctrflow, serve, $(MODEL), --host=0.0.0.0, --port=8000, --grpc-port=8001, --workers=$(CPUS), --wait]
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
          envFrom: [configMapRef: {name: ctrflow-settings}]
          env:
            - {name: CPUS, valueFrom: {resourceFieldRef: {resource: limits.cpu}}} # rounded up
            - {name: CTRFLOW_TOKEN, valueFrom: {secretKeyRef: {name: ctrflow, key: CTRFLOW_TOKEN}}}
            - {name: STORE_PASSWORD, valueFrom: {secretKeyRef: {name: ctrflow, key: STORE_PASSWORD}}}
            - {name: CTRFLOW_STORE, value: "redis://:$(STORE_PASSWORD)@ctrflow-store:6379"}
            - name: MLFLOW_TRACKING_USERNAME
              valueFrom: {secretKeyRef: {name: ctrflow, key: MLFLOW_TRACKING_USERNAME, optional: true}}
            - name: MLFLOW_TRACKING_PASSWORD
              valueFrom: {secretKeyRef: {name: ctrflow, key: MLFLOW_TRACKING_PASSWORD, optional: true}}
            - name: AWS_ACCESS_KEY_ID
              valueFrom: {secretKeyRef: {name: ctrflow, key: AWS_ACCESS_KEY_ID, optional: true}}
            - name: AWS_SECRET_ACCESS_KEY
              valueFrom: {secretKeyRef: {name: ctrflow, key: AWS_SECRET_ACCESS_KEY, optional: true}}
          # Without a champion the server is live and not ready, so it waits and is not restarted.
          startupProbe: # 15 minutes, which is as long as the server lets a version take to load
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 180
          livenessProbe: # a minute, since the server itself replaces a worker that is silent for 30 s
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          lifecycle:
            preStop: {sleep: {seconds: 5}} # requests still come until every proxy has heard that the pod is ending
          resources:
            requests: {cpu: "2", memory: 4Gi, ephemeral-storage: 1Gi}
            limits: {cpu: "2", memory: 4Gi, ephemeral-storage: 2Gi}
          securityContext: *locked
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: scratch, mountPath: /tmp, subPath: tmp}
            - {name: scratch, mountPath: /home/ctrflow, subPath: home}
      volumes:
        - {name: scratch, emptyDir: {}}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 20Gi}}}
---
apiVersion: v1
kind: Service
metadata:
  name: ctrflow-server
  labels: &labels {app.kubernetes.io/component: server}
spec:
  selector: *labels
  ports:
    - {name: http, port: 8000, targetPort: http, appProtocol: http}
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c}
---
# This name resolves to each ready pod, for Prometheus and for gRPC clients that balance their own calls.
apiVersion: v1
kind: Service
metadata:
  name: ctrflow-server-pods
  labels: &labels {app.kubernetes.io/component: server}
spec:
  clusterIP: None
  selector: *labels
  ports:
    - {name: http, port: 8000, targetPort: http, appProtocol: http}
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: ctrflow-server
  labels: &labels {app.kubernetes.io/component: server}
spec:
  selector: {matchLabels: *labels}
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow # pods that wait for a first champion must not block a node's upkeep
