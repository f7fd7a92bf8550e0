# The Prefect worker, which runs the flows. It is a StatefulSet because a killed run resumes from its volume.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ctrflow-worker
  labels: &labels {app.kubernetes.io/component: worker}
spec:
  replicas: 1
  serviceName: "" # nothing connects to a worker
  podManagementPolicy: Parallel # so that a pod that fails on a bad config is replaced once the config is corrected
  selector: {matchLabels: *labels}
  template:
    metadata: {labels: *labels}
    spec:
      terminationGracePeriodSeconds: 60
      shareProcessNamespace: true # Kubernetes' own first process then reaps the children of killed runs
      initContainers:
        # Every account may write to an emptyDir, and ctrflow keeps no compiled code in such a folder.
        - name: private-folders
          image: ctrflow
          command: [mkdir, -p, -m, "700", /scratch/home, /scratch/tmp]
          volumeMounts: [{name: scratch, mountPath: /scratch}]
          resources:
            requests: {cpu: 100m, memory: 64Mi}
            limits: {cpu: 100m, memory: 64Mi}
          securityContext: &locked
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
        # A changed config makes a new pod, which deploys it. Deploying again keeps the dashboard's edits.
        - name: deploy
          image: ctrflow
          command: [ctrflow, deploy, /pipelines/$(MODEL).yaml, --pool=ctrflow]
          envFrom: &settings [configMapRef: {name: ctrflow-settings}]
          env:
            - &prefect-login
              name: PREFECT_API_AUTH_STRING
              valueFrom: {secretKeyRef: {name: ctrflow, key: PREFECT_API_AUTH_STRING, optional: true}}
            - &mlflow-user
              name: MLFLOW_TRACKING_USERNAME
              valueFrom: {secretKeyRef: {name: ctrflow, key: MLFLOW_TRACKING_USERNAME, optional: true}}
            - &mlflow-password
              name: MLFLOW_TRACKING_PASSWORD
              valueFrom: {secretKeyRef: {name: ctrflow, key: MLFLOW_TRACKING_PASSWORD, optional: true}}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {cpu: "1", memory: 2Gi}
          securityContext: *locked
          volumeMounts: &mounts
            - {name: pipelines, mountPath: /pipelines, readOnly: true}
            - {name: state, mountPath: /state}
            - {name: scratch, mountPath: /tmp, subPath: tmp}
            - {name: scratch, mountPath: /home/ctrflow, subPath: home}
            - {name: shared-memory, mountPath: /dev/shm}
      containers:
        - name: worker
          image: ctrflow
          command: [prefect, worker, start, --pool=ctrflow, --type=process, --install-policy=never, --with-healthcheck]
          ports: [{name: health, containerPort: 8080}]
          envFrom: *settings
          env:
            - {name: PREFECT_WORKER_WEBSERVER_HOST, value: 0.0.0.0}
            - {name: PREFECT_WORKER_WEBSERVER_PORT, value: "8080"}
            # These libraries would start a thread for each core of the node.
            - {name: OMP_NUM_THREADS, valueFrom: {resourceFieldRef: {resource: limits.cpu}}}
            - {name: NUMBA_NUM_THREADS, valueFrom: {resourceFieldRef: {resource: limits.cpu}}}
            - *prefect-login
            - {name: STORE_PASSWORD, valueFrom: {secretKeyRef: {name: ctrflow, key: STORE_PASSWORD}}}
            - {name: CTRFLOW_STORE, value: "redis://:$(STORE_PASSWORD)@ctrflow-store:6379"}
            - *mlflow-user
            - *mlflow-password
            - name: AWS_ACCESS_KEY_ID
              valueFrom: {secretKeyRef: {name: ctrflow, key: AWS_ACCESS_KEY_ID, optional: true}}
            - name: AWS_SECRET_ACCESS_KEY
              valueFrom: {secretKeyRef: {name: ctrflow, key: AWS_SECRET_ACCESS_KEY, optional: true}}
          # Prefect's check fails once the worker has not polled its server for five minutes.
          startupProbe:
            httpGet: {path: /health, port: health}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe: # slow to give up, since a restart ends the runs that are under way
            httpGet: {path: /health, port: health}
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 10
          resources:
            requests: {cpu: "4", memory: 16Gi, ephemeral-storage: 10Gi}
            limits: {cpu: "4", memory: 16Gi, ephemeral-storage: 50Gi}
          securityContext: *locked
          volumeMounts: *mounts
      volumes:
        - {name: pipelines, configMap: {name: ctrflow-pipelines}}
        - {name: scratch, emptyDir: {}}
        # Training on several GPUs goes through /dev/shm, of which a container otherwise has 64 MB.
        - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 100Gi}}}
