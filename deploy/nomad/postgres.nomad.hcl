# PostgreSQL, from the client's own packages, on a volume with a standby: see volumes/standby.hcl.
# The block reschedule suits any job whose volume has standbys.
#
# The password of the user postgres is read once, when the database is made:
#   nomad var put -out none nomad/jobs/postgres password=-

variable "volume" {
  type    = string
  default = "accounts"
}

variable "name" {
  type    = string
  default = "postgres"
}

variable "programs" {
  description = "Where initdb and postgres are installed on each client."
  type        = string
  default     = "/usr/lib/postgresql/15/bin"
}

variable "port" {
  type    = number
  default = 5432
}

job "postgres" {
  id   = var.name
  name = var.name

  group "database" {
    # No constraint is needed: Nomad places the group on one of the volume's homes.
    volume "data" {
      type            = "csi"
      source          = var.volume
      attachment_mode = "file-system"
      access_mode     = "single-node-writer"
    }

    network {
      port "sql" {
        static = var.port
      }
    }

    service {
      name     = var.name
      provider = "nomad"
      port     = "sql"

      # With this, "nomad job run" waits until the database listens.
      check {
        type     = "tcp"
        interval = "2s"
        timeout  = "2s"
      }
    }

    # There is no stop_on_client_after: an outage of Nomad's servers would stop the database, and Nomad would not start it
    # again. A second database cannot start beside this one, because a standby mounts only after a handover or a promotion.

    # A mount on a standby fails until the volume is promoted. By default, Nomad would wait up to an hour to try again.
    reschedule {
      delay          = "5s"
      delay_function = "constant"
      unlimited      = true
    }

    task "postgres" {
      driver = "exec"

      # At the default signal of other task drivers, SIGTERM, PostgreSQL would wait for its clients to leave.
      kill_signal  = "SIGINT"
      kill_timeout = "30s"

      config {
        command = "/bin/sh"
        args    = ["local/start"]
      }

      env {
        PROGRAMS = var.programs
      }

      template {
        destination = "local/start"
        data        = <<-EOT
          set -eu
          if [ ! -d /data/postgres ]; then
            rm -rf /data/new
            "$PROGRAMS/initdb" --pgdata=/data/new --username=postgres --pwfile=secrets/password --auth=scram-sha-256 --data-checksums
            echo 'host all all all scram-sha-256' >>/data/new/pg_hba.conf
            mv /data/new /data/postgres
          fi
          exec "$PROGRAMS/postgres" -D /data/postgres -h "$NOMAD_IP_sql" -p "$NOMAD_PORT_sql" -k ''
        EOT
      }

      template {
        destination = "secrets/password"
        once        = true # A template that keeps watching fails its task after minutes without the servers.
        data        = "{{ with nomadVar \"nomad/jobs/${var.name}\" }}{{ .password }}{{ end }}"
      }

      volume_mount {
        volume      = "data"
        destination = "/data"
      }

      resources {
        cpu    = 200
        memory = 512
      }
    }
  }
}
