# For `nomad volume register`: a volume that the driver already has, here one of the job's static_volumes.
type        = "csi"
plugin_id   = "hostpath"
id          = "media"
name        = "media"
external_id = "media@client-1"

capability {
  access_mode     = "single-node-writer"
  attachment_mode = "file-system"
}

# Nomad doesn't ask where a registered volume is. Name the client that follows the @ in its ID.
topology_request {
  required {
    topology {
      segments = { "hostpath.csi.local/node" = "client-1" }
    }
  }
}
