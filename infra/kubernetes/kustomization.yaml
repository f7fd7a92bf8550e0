# ctrflow on Kubernetes: see docs/kubernetes.md. Put your own images and addresses in this file, and no secret.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: ctrflow
resources: [base, ../pipelines]

components: []
# Either or both of:
#   components/gpu             the worker trains on an NVIDIA GPU
#   components/shared-traffic  the servers and the worker share the history of requests

images:
  - {name: ctrflow, newName: registry.example.com/ctrflow, newTag: "1"}
  - {name: ctrflow-serving, newName: registry.example.com/ctrflow-serving, newTag: "1"}

configMapGenerator:
  - name: ctrflow-settings # the server and the worker get each of these as a variable
    literals:
      - MODEL=ads # the name of both the model and its config file
      - MLFLOW_TRACKING_URI=http://mlflow.mlflow:5000
      - PREFECT_API_URL=http://prefect.prefect:4200/api
      - AWS_DEFAULT_REGION=us-east-1 # for an S3 store other than Amazon's, add AWS_ENDPOINT_URL
      # Where a browser finds the two dashboards, for the links to them.
      - CTRFLOW_MLFLOW_UI_URL=https://mlflow.example.com
      - PREFECT_UI_URL=https://prefect.example.com
