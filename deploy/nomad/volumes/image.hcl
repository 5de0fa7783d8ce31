# A filesystem in a file, with an enforced size on any disk.
type      = "csi"
plugin_id = "hostpath"
id        = "database"
name      = "database"

capacity_min = "320MiB"

capability {
  access_mode     = "single-node-writer"
  attachment_mode = "file-system"
}

mount_options {
  fs_type = "xfs" # or ext4, the default
}

parameters {
  plugin = "image"
  uid    = "65534"
}
