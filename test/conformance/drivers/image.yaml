# What Kubernetes' storage suite may expect of the chart's class hostpath-block.
StorageClass:
  FromExistingClassName: hostpath-block
SnapshotClass:
  FromExistingClassName: hostpath
VolumeAttributesClass:
  FromExistingClassName: hostpath-csi-hourly
# Inline volumes have no class, so only this file has them.
InlineVolumes:
  - Attributes: {size: 16Mi}
DriverInfo:
  Name: hostpath.csi.local
  TopologyKeys: [hostpath.csi.local/node]
  SupportedSizeRange: {Min: 320Mi}
  SupportedMountOption: {noatime: {}}
  SupportedFsType: {"": {}, ext4: {}, xfs: {}}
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
