# Appends a numbered line to /data/log on a volume, five times a second.

variable "volume" {
  type    = string
  default = "notes"
}

variable "name" {
  type    = string
  default = "example"
}

variable "count" {
  description = "More than one needs a shared volume: see volumes/shared.hcl."
  type        = number
  default     = 1
}

job "example" {
  id   = var.name
  name = var.name

  group "writer" {
    count = var.count

    # No constraint is needed: Nomad places the group on the client that has the volume.
    volume "data" {
      type            = "csi"
      source          = var.volume
      attachment_mode = "file-system"
      access_mode     = var.count > 1 ? "multi-node-multi-writer" : "single-node-writer"
    }

    task "writer" {
      driver = "exec"

      config {
        command = "/bin/sh"
        args    = ["-ec", "trap exit INT TERM; n=0; while :; do n=$((n+1)); echo $NOMAD_SHORT_ALLOC_ID $n >>/data/log; sleep 0.2; done"]
      }

      volume_mount {
        volume      = "data"
        destination = "/data"
      }

      resources {
        cpu    = 20
        memory = 64
      }
    }
  }
}
