# What Kubernetes' storage suite may expect of the chart's class hostpath-dir.
StorageClass:
  FromExistingClassName: hostpath-dir
SnapshotClass:
  FromExistingClassName: hostpath
VolumeAttributesClass:
  FromExistingClassName: hostpath-csi-hourly
# Only this class can take the test of groups, which restores into claims of 1Mi: an image with a filesystem is larger.
GroupSnapshotClass:
  FromExistingClassName: hostpath
DriverInfo:
  Name: hostpath.csi.local
  TopologyKeys: [hostpath.csi.local/node]
  SupportedSizeRange: {Min: 1Mi}
  SupportedMountOption: {noatime: {}}
  StressTestOptions: {NumPods: 4, NumRestarts: 2}
  VolumeSnapshotStressTestOptions: {NumPods: 2, NumSnapshots: 3}
  Capabilities:
    capacity: true
    controllerExpansion: true
    exec: true
    fsGroup: true
    groupSnapshot: true
    multiplePVsSameID: true
    multipods: true
    nodeExpansion: true
    persistence: true
    pvcDataSource: true
    readWriteOncePod: true
    singleNodeVolume: true
    snapshotDataSource: true
    topology: true
    # The test of this reads df, which in a directory shows the whole disk.
    FSResizeFromSourceNotSupported: true
