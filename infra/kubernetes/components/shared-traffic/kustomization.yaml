# Gives the servers and the worker one folder for the history of requests, so that the monitor sees refused ones.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [claim.yaml]
patches:
  - target: {kind: StatefulSet, name: ctrflow-(server|worker)}
    patch: |
      - op: add
        path: /spec/template/spec/volumes/-
        value: {name: traffic, persistentVolumeClaim: {claimName: ctrflow-traffic}}
      - op: add
        path: /spec/template/spec/containers/0/volumeMounts/-
        value: {name: traffic, mountPath: /traffic}
  - target: {kind: StatefulSet, name: ctrflow-server}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/command/-, value: --traffic=/traffic}
