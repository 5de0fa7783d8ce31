# A directory with an enforced size. The disk must be btrfs, XFS or ext4 with quotas turned on.
type      = "csi"
plugin_id = "hostpath"
id        = "uploads"
name      = "uploads"

capacity_min = "256MiB"

capability {
  access_mode     = "single-node-writer"
  attachment_mode = "file-system"
}

# Even if empty, Nomad needs this block to expand a volume that is in use.
mount_options {}

parameters {
  plugin = "quota"
  uid    = "65534"
}
