# Two more disks, an executable plugin, and a StorageClass for each.
disks:
  fast: /srv/fast # btrfs, after `btrfs quota enable /srv/fast`
  scratch: /srv/scratch
plugins:
  configMap: hostpath-csi-plugins
storageClasses:
  fast:
    parameters: {plugin: quota, disk: fast, mode: "0777"}
  scratch:
    parameters: {plugin: image, disk: scratch, mode: "0777"}
  labelled:
    parameters: {plugin: labelled}
