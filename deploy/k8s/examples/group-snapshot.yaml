# One moment of every claim that has the label.
apiVersion: groupsnapshot.storage.k8s.io/v1
kind: VolumeGroupSnapshot
metadata:
  name: db
spec:
  source:
    selector:
      matchLabels: {app: db}
