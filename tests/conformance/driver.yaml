# What Berth can do, in the suite's words. run.sh adds the classes and the nodes.
DriverInfo:
  Name: e2e.berth.csi.local
  # The least that XFS takes.
  SupportedSizeRange: {Min: 300Mi, Max: 16Ti}
  SupportedFsType: {"": {}, ext4: {}, xfs: {}}
  SupportedMountOption: {noatime: {}, nodev: {}}
  TopologyKeys: [berth.csi.local/node]
  Capabilities:
    persistence: true
    block: true
    fsGroup: true
    exec: true
    multipods: true
    multiplePVsSameID: true
    readWriteOncePod: true
    snapshotDataSource: true
    pvcDataSource: true
    controllerExpansion: true
    nodeExpansion: true
    offlineExpansion: true
    onlineExpansion: true
    topology: true
    capacity: true
    singleNodeVolume: true
  StressTestOptions: {NumPods: 10, NumRestarts: 5}
  VolumeSnapshotStressTestOptions: {NumPods: 5, NumSnapshots: 5}
  VolumeModifyStressTestOptions: {NumPods: 10}
SnapshotClass: {FromExistingClassName: berth-e2e}
VolumeAttributesClass: {FromExistingClassName: e2e-fast}
