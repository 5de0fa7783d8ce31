# The base, plus the snapshotter and a VolumeSnapshotClass.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
  - generated.yaml
patches:
  - path: generated-controller.yaml
