# Gives the worker one NVIDIA GPU. The cluster needs NVIDIA's device plugin.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |
      apiVersion: apps/v1
      kind: StatefulSet
      metadata:
        name: ctrflow-worker
      spec:
        template:
          spec:
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: worker
                resources: {limits: {nvidia.com/gpu: 1}}
