# On Kubernetes, the worker finds these files in /pipelines. List each of your own here.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: ctrflow-pipelines
    files: [ads.yaml]
