# Three more disks, a pool on one of them, an executable plugin, and StorageClasses for them.
disks:
  fast: /srv/fast # btrfs, after `btrfs quota enable /srv/fast`
  scratch: /srv/scratch
  bulk: /srv/bulk
extraPools:
  archive: {size: 1Gi, disk: bulk} # comes with the class hostpath-pool-archive
plugins:
  configMap: hostpath-csi-plugins
storageClasses:
  fast:
    parameters: {plugin: quota, disk: fast, mode: "0777"}
  scratch:
    parameters: {plugin: image, disk: scratch, mode: "0777"}
  labelled:
    parameters: {plugin: labelled}
