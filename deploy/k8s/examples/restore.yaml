# One claim restored from a snapshot, one cloned from another claim, and a pod that uses both.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: restored
spec:
  storageClassName: hostpath-xfs
  accessModes: [ReadWriteOnce]
  dataSource: {apiGroup: snapshot.storage.k8s.io, kind: VolumeSnapshot, name: data}
  resources:
    requests:
      storage: 1Gi
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: cloned
spec:
  storageClassName: hostpath-xfs
  accessModes: [ReadWriteOnce]
  dataSource: {kind: PersistentVolumeClaim, name: data}
  resources:
    requests:
      storage: 1Gi
---
apiVersion: v1
kind: Pod
metadata:
  name: reader
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: shell
      image: busybox:1
      command: [sleep, "1000000"]
      volumeMounts:
        - {name: restored, mountPath: /restored}
        - {name: cloned, mountPath: /cloned}
  volumes:
    - name: restored
      persistentVolumeClaim: {claimName: restored}
    - name: cloned
      persistentVolumeClaim: {claimName: cloned}
