# Two settings for a claim that has a standby. It chooses one with volumeAttributesClassName, and can change to the other.
apiVersion: storage.k8s.io/v1
kind: VolumeAttributesClass
metadata:
  name: failover-manual
driverName: hostpath.csi.local
parameters: {sync-interval: 10s, failover: manual}
---
apiVersion: storage.k8s.io/v1
kind: VolumeAttributesClass
metadata:
  name: failover-auto
driverName: hostpath.csi.local
parameters: {sync-interval: 10s, failover: auto}
