# One volume for several allocations. Nomad calls this multi-node, but they all run on its client.
type      = "csi"
plugin_id = "hostpath"
id        = "common"
name      = "common"

capacity_min = "1GiB"

capability {
  access_mode     = "multi-node-multi-writer"
  attachment_mode = "file-system"
}

# Even if empty, Nomad needs this block to expand a volume that is in use.
mount_options {}

parameters {
  shared = "true"
  uid    = "65534"
}
