# A loop-mounted filesystem, through the executable plugin examples/plugins/loopfs.
type      = "csi"
plugin_id = "hostpath"
id        = "archive"
name      = "archive"

capacity_min = "320MiB"

capability {
  access_mode     = "single-node-writer"
  attachment_mode = "file-system"
}

# Even if empty, Nomad needs this block to expand a volume that is in use.
mount_options {}

parameters {
  plugin     = "loopfs"
  filesystem = "xfs"
  uid        = "65534"
}
