# Generated from the chart by 'make manifests'. Do not edit.
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: hostpath-csi-snapshots
  labels:
    app.kubernetes.io/name: hostpath-csi
    app.kubernetes.io/instance: hostpath-csi
rules:
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshotclasses]
    verbs: [get, list, watch]
  # A finalizer keeps a snapshot while it is being restored.
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshots]
    verbs: [update]
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshotcontents]
    verbs: [get, list, watch, update, patch]
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshotcontents/status]
    verbs: [update, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: hostpath-csi-snapshots
  labels:
    app.kubernetes.io/name: hostpath-csi
    app.kubernetes.io/instance: hostpath-csi
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: hostpath-csi-snapshots
subjects:
  - kind: ServiceAccount
    name: hostpath-csi-controller
    namespace: hostpath-csi
---
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotClass
metadata:
  name: hostpath
  labels:
    app.kubernetes.io/name: hostpath-csi
    app.kubernetes.io/instance: hostpath-csi
  annotations:
    # Among the classes of this driver only.
    snapshot.storage.kubernetes.io/is-default-class: "true"
driver: hostpath.csi.local
deletionPolicy: Delete
