# PostgreSQL, from the client's own packages, on a volume with a standby: see volumes/standby.hcl.
# The blocks disconnect and reschedule suit any job whose volume has standbys.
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

    # The driver fences nothing. So a client that is cut off must stop the database before another client starts it.
    disconnect {
      stop_on_client_after = "20s"
    }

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
        change_mode = "noop"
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
