# A StatefulSet whose claim local-path-provisioner has served.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: pvc-old
  annotations:
    pv.kubernetes.io/provisioned-by: rancher.io/local-path
spec:
  storageClassName: local-path
  persistentVolumeReclaimPolicy: Delete
  accessModes: [ReadWriteOnce]
  capacity: {storage: 128Mi}
  hostPath: {path: /var/lib/rancher/k3s/storage/pvc-old_shop_data-cart-0, type: DirectoryOrCreate}
  nodeAffinity:
    required:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: kubernetes.io/hostname, operator: In, values: [n2]}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: cart
spec:
  selector:
    matchLabels: {app: cart}
  template:
    metadata:
      labels: {app: cart}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: cart
          image: busybox:1
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        storageClassName: local-path
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 128Mi}
