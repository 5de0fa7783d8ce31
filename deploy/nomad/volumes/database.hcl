# For a database, on any disk: ext4 with an enforced size, whose snapshots are instant and taken on a schedule.
# It needs the job's variable pool_size.
type      = "csi"
plugin_id = "hostpath"
id        = "orders"
name      = "orders"

capacity_min = "1GiB"

capability {
  access_mode     = "single-node-writer"
  attachment_mode = "file-system"
}

mount_options {
  fs_type = "ext4"
}

parameters {
  plugin            = "image"
  disk              = "pool"
  snapshot-schedule = "hourly=24,daily=7"
  uid               = "65534" # the user that the database runs as
}
