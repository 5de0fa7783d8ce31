# What Kubernetes' storage suite may expect of the chart's class hostpath-xfs.
StorageClass:
  FromExistingClassName: hostpath-xfs
SnapshotClass:
  FromExistingClassName: hostpath
VolumeAttributesClass:
  FromExistingClassName: hostpath-csi-hourly
DriverInfo:
  Name: hostpath.csi.local
  TopologyKeys: [hostpath.csi.local/node]
  SupportedSizeRange: {Min: 320Mi}
  SupportedMountOption: {noatime: {}}
  StressTestOptions: {NumPods: 4, NumRestarts: 2}
  VolumeSnapshotStressTestOptions: {NumPods: 2, NumSnapshots: 3}
  Capabilities:
    block: true
    capacity: true
    controllerExpansion: true
    exec: true
    fsGroup: true
    multiplePVsSameID: true
    multipods: true
    nodeExpansion: true
    persistence: true
    pvcDataSource: true
    readWriteOncePod: true
    singleNodeVolume: true
    snapshotDataSource: true
    topology: true
