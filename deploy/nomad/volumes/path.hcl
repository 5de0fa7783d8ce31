# A directory that already exists under one of the job's allow_paths. Deleting the volume keeps it.
type      = "csi"
plugin_id = "hostpath"
id        = "photos"
name      = "photos"

capability {
  access_mode     = "single-node-writer"
  attachment_mode = "file-system"
}

parameters {
  path = "/opt/exports/photos"
}

topology_request {
  required {
    topology {
      segments = { "hostpath.csi.local/node" = "client-1" }
    }
  }
}
