# For a cluster without the snapshot CRDs. Make the namespace and the peer secret first: see docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - generated.yaml
