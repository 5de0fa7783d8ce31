# A plain directory. Its size is advisory.
type      = "csi"
plugin_id = "hostpath"
id        = "notes"
name      = "notes"

capacity_min = "1GiB"

capability {
  access_mode     = "single-node-writer"
  attachment_mode = "file-system"
}

# Even if empty, Nomad needs this block to expand a volume that is in use.
mount_options {}

parameters {
  plugin = "mkdir"
  uid    = "65534" # nobody, as whom the exec driver runs tasks
}
