# Memory, through the executable plugin examples/plugins/tmpfs. A reboot empties it.
type      = "csi"
plugin_id = "hostpath"
id        = "scratch"
name      = "scratch"

capacity_min = "64MiB"

capability {
  access_mode     = "single-node-writer"
  attachment_mode = "file-system"
}

# Even if empty, Nomad needs this block to expand a volume that is in use.
mount_options {}

parameters {
  plugin = "tmpfs"
  uid    = "65534"
}
