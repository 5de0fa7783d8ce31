# The driver, on every Linux client. See docs/nomad.md.
#
# With more than one client, the instances need a secret to talk to each other:
#   hostpath-csi secret | nomad var put -out none nomad/jobs/hostpath-csi secret=-
#
# With ACLs, also apply hostpath-csi.policy.hcl. Nomad does not remember variables, so keep them in a file, and give it each time:
#   nomad job run -var-file hostpath-csi.vars hostpath-csi.nomad.hcl

variable "driver" {
  description = "raw_exec runs the binary on the host; docker runs the image."
  type        = string
  default     = "raw_exec"

  validation {
    condition     = contains(["raw_exec", "docker"], var.driver)
    error_message = "Use raw_exec or docker: the mounts of other task drivers don't reach the host."
  }
}

variable "binary" {
  description = "raw_exec: where the binary is installed on each client."
  type        = string
  default     = "/usr/local/bin/hostpath-csi"
}

variable "nomad_client_dir" {
  description = "raw_exec: the clients' state_dir, which is normally <data_dir>/client."
  type        = string
  default     = "/opt/nomad/data/client"
}

variable "image" {
  description = "docker: the image, as built by `make image`."
  type        = string
  default     = "hostpath-csi:dev"
}

variable "privileged" {
  description = "docker: false grants only CAP_SYS_ADMIN, which rules out loop devices."
  type        = bool
  default     = true
}

variable "data_dir" {
  description = "Holds the state and the volumes on each client."
  type        = string
  default     = "/var/lib/hostpath-csi"

  validation {
    condition     = substr(var.data_dir, 0, 1) == "/"
    error_message = "Give an absolute path: a relative one would be deleted with the allocation."
  }
}

variable "identity_dir" {
  description = "Holds a file that names each client's state. Keep it off the disk of data_dir."
  type        = string
  default     = "/var/lib/hostpath-csi-identity"
}

variable "plugin_dir" {
  description = "Holds the executable plugins on each client."
  type        = string
  default     = "/etc/hostpath-csi/plugins"
}

variable "disks" {
  description = "More disks, as name = directory."
  type        = map(string)
  default     = {}
}

variable "pool_size" {
  description = "Makes the disk \"pool\", for raw block and for clients without BPF, in a file that takes this size on each client. It can grow, but not shrink."
  type        = string
  default     = ""

  validation {
    condition     = var.pool_size == "" || regex_replace(var.pool_size, "(?i)^[0-9]*[.]?[0-9]+ ?[mgtp]i?b?$", "") == ""
    error_message = "Give a size with its unit, such as 100GiB."
  }
}

variable "pool_disk" {
  description = "The disk that holds the pool's file: default, which is data_dir, or one of disks."
  type        = string
  default     = "default"
}

variable "extra_pools" {
  description = "More pools, as name = \"SIZE\" or \"SIZE:DISK\"."
  type        = map(string)
  default     = {}

  validation {
    condition = length([
      for name, pool in var.extra_pools : name
      if regex_replace("${name}=${pool}", "^[a-z0-9-]{1,63}=(?i:[0-9]*[.]?[0-9]+ ?[mgtp]i?b?)(:[a-z0-9-]+)?$", "") != ""
    ]) == 0
    error_message = "Give each pool a name of a-z, 0-9 and -, and a size with its unit, as in {logs=\"20GiB\"} or {logs=\"20GiB:ssd\"}."
  }

  validation {
    condition     = !contains(keys(var.extra_pools), "pool")
    error_message = "The name \"pool\" is the first pool's: set pool_size, or choose another name."
  }
}

variable "keep_deleted" {
  description = "How long a deleted volume can be undeleted, such as 24h or 7d. It holds its room meanwhile."
  type        = string
  default     = ""

  validation {
    condition     = regex_replace(var.keep_deleted, "^(0|([0-9]*[.]?[0-9]+[wdhms])+)$", "") == ""
    error_message = "Give a duration in w, d, h, m or s, such as 24h or 7d."
  }
}

variable "sync_bandwidth" {
  description = "The most that each client sends to standbys in a second, such as 50MiB. A handover's last changes are exempt."
  type        = string
  default     = ""

  validation {
    condition     = regex_replace(var.sync_bandwidth, "(?i)^(0|[0-9]*[.]?[0-9]+ ?[kmgt]i?b?)$", "") == ""
    error_message = "Give the bytes of one second with their unit, such as 50MiB."
  }
}

variable "backups" {
  description = "Back volumes up to the repository in the Nomad variable nomad/jobs/hostpath-csi/driver."
  type        = bool
  default     = false
}

variable "backup_dir" {
  description = "docker: for a repository that is a directory, where the clients mount its filesystem."
  type        = string
  default     = ""
}

variable "backup_memory" {
  description = "In MiB, for restic. With backups, it is added to memory."
  type        = number
  default     = 768
}

variable "allow_paths" {
  description = "Roots under which existing directories may be registered as volumes."
  type        = list(string)
  default     = []
}

variable "static_volumes" {
  description = "Volumes declared here, as name = directory."
  type        = map(string)
  default     = {}
}

variable "extra_args" {
  description = "More flags for `hostpath-csi serve`."
  type        = list(string)
  default     = []
}

variable "peer_port" {
  description = "The TCP port on which the instances reach each other."
  type        = number
  default     = 7420
}

variable "metrics" {
  description = "Serve /metrics on a port that Nomad picks, as the service hostpath-csi-metrics."
  type        = bool
  default     = true
}

variable "operator" {
  description = "Run hostpath-operator, which fails volumes over, replaces lost standbys and keeps Nomad's records true."
  type        = bool
  default     = true
}

variable "operator_binary" {
  description = "raw_exec: where that is installed on each client, if not beside the binary."
  type        = string
  default     = ""
}

variable "replace_after" {
  description = "How long a standby must have been lost before another client takes its place."
  type        = string
  default     = "10m"

  validation {
    condition     = var.replace_after != "" && regex_replace(var.replace_after, "^([0-9]*[.]?[0-9]+[wdhms])+$", "") == ""
    error_message = "Give a duration in w, d, h, m or s, such as 10m or 2h."
  }
}

variable "datacenters" {
  type    = list(string)
  default = ["*"]
}

variable "node_pool" {
  type    = string
  default = "all"
}

variable "memory" {
  description = "In MiB, for the driver and the plugins that it runs."
  type        = number
  default     = 256
}

locals {
  plugin_id = "hostpath"
  docker    = var.driver == "docker"

  # An address among extra_args takes the place of the job's own.
  metrics = var.metrics && length([for arg in var.extra_args : arg if trimprefix(arg, "--http-listen") != arg]) == 0

  pools = merge(var.extra_pools, var.pool_size == "" ? {} : { pool = "${var.pool_size}:${var.pool_disk}" })
  disks = concat(["default"], keys(var.disks))

  mistakes = flatten([for name, pool in local.pools : [
    local.docker && !var.privileged ? ["A pool needs loop devices: leave privileged at true."] : [],
    contains(local.disks, name) ? ["The pool ${name} has the name of a disk: give it another, in extra_pools."] : [],
    [for disk in slice(split(":", pool), 1, length(split(":", pool))) :
      "The pool ${name} is on the disk ${disk}, which is unknown: add it to disks." if !contains(local.disks, disk)
    ],
  ]])
  # A validation block sees only its own variable. This stops the job with the text of a mistake that involves several.
  refusal = [for mistake in local.mistakes : parseint(mistake, 10)]

  args = concat(
    [
      "serve",
      "--node-pool=$${node.pool}",
      "--data-dir=${var.data_dir}",
      "--plugin-dir=${var.plugin_dir}",
    ],
    [for name, dir in var.disks : "--disk=${name}=${dir}"],
    [for name, pool in local.pools : "--pool=${name}=${pool}"],
    var.keep_deleted == "" ? [] : ["--keep-deleted=${var.keep_deleted}"],
    var.sync_bandwidth == "" ? [] : ["--sync-bandwidth=${var.sync_bandwidth}"],
    [for dir in var.allow_paths : "--allow-path=${dir}"],
    [for name, dir in var.static_volumes : "--static=${name}=${dir}"],
    var.extra_args,
  )

  all_dirs = distinct([
    for dir in concat([var.data_dir], values(var.disks), var.allow_paths, values(var.static_volumes), compact([var.backup_dir])) : trimsuffix(dir, "/")
  ])

  # A shared mount inside another would multiply on the host each time the container starts. So a pool needs none:
  # it is mounted inside its disk, reaches the host from there, and comes back into the next container with it.
  volume_dirs = [
    for dir in local.all_dirs : dir
    if length([for outer in local.all_dirs : outer if trimprefix(dir, "${outer}/") != dir]) == 0
  ]

  # Each key of this Nomad variable but the repository becomes a file, which the driver reads whenever it runs restic.
  backup_variable = "nomad/jobs/hostpath-csi/driver"
  backup_files    = var.backups ? ["password", "env", "ssh_key", "known_hosts"] : []

  peer_secret = <<-EOT
    {{ if nomadVarExists "nomad/jobs/hostpath-csi" -}}
    {{ with nomadVar "nomad/jobs/hostpath-csi" }}{{ .secret }}{{ end }}
    {{ end -}}
  EOT

  peers = <<-EOT
    {{ range nomadService "hostpath-csi" -}}
    {{ if .Address | contains ":" }}[{{ .Address }}]{{ else }}{{ .Address }}{{ end }}:{{ .Port }}
    {{ end -}}
  EOT

  operator_args = [
    "run",
    "--orchestrator=nomad",
    "--namespace=$${NOMAD_NAMESPACE}",
    "--plugin-id=${local.plugin_id}",
    "--peer-secret-file=$${NOMAD_SECRETS_DIR}/peer-secret",
    "--replace-after=${var.replace_after}",
  ]

  operator_binary = var.operator_binary != "" ? var.operator_binary : "${dirname(var.binary)}/hostpath-operator"

  # Nomad restarts a task only if its job has changed. It cannot see the clients' programs, so the job holds a checksum of
  # the copies on the machine that submits it: the installed ones, and those of the archive in the working directory.
  binary_checksum = sha256(join("", [for path in local.docker ? [] : [var.binary, local.operator_binary, "bin/hostpath-csi", "bin/hostpath-operator"] : try(sha256(filebase64(path)), "")]))

  identity_file = "${var.identity_dir}/identity"
  # In the data directory, the file would go missing together with the state.
  has_identity        = trimprefix(local.identity_file, "${trimsuffix(var.data_dir, "/")}/") == local.identity_file
  identity_is_mounted = length([for dir in local.volume_dirs : dir if trimprefix(local.identity_file, "${dir}/") != local.identity_file]) > 0
}

job "hostpath-csi" {
  type        = "system"
  datacenters = var.datacenters
  node_pool   = var.node_pool
  priority    = 90 # Workloads that need the driver must not preempt it.

  meta {
    binary_checksum = local.binary_checksum
  }

  constraint {
    attribute = "${attr.kernel.name}"
    value     = "linux"
  }

  # A driver that refuses to start, as without a pool that holds volumes, stops the rollout at its client.
  # There is no auto_revert, because an older release cannot open a state that a newer one has upgraded.
  update {
    max_parallel     = 1
    min_healthy_time = "5s"
  }

  group "driver" {
    # A drain stops the driver as soon as the last workload has ended, while Nomad is still unmounting its volumes.
    # The driver hands only unmounted volumes to their standbys. Its peers no longer find it, so keep this short.
    shutdown_delay = "2s"

    # A fixed port keeps an instance's address through upgrades.
    network {
      port "peer" {
        static = var.peer_port
      }

      port "metrics" {}
    }

    # No check: an instance that is down must stay listed, or a name that it holds could be given out again.
    service {
      name     = "hostpath-csi"
      provider = "nomad"
      port     = "peer"
    }

    dynamic "service" {
      for_each = local.metrics ? [1] : []
      content {
        name     = "hostpath-csi-metrics"
        provider = "nomad"
        port     = "metrics"
      }
    }

    restart {
      mode     = "delay"
      attempts = 5
      interval = "1m"
      delay    = "2s"
    }

    task "driver" {
      driver       = var.driver
      kill_timeout = "30s" # The driver takes up to 24 s to hand volumes over and end its calls.

      dynamic "config" {
        for_each = local.docker ? [] : [1]
        content {
          command = var.binary
          args    = local.args
        }
      }

      dynamic "config" {
        for_each = local.docker ? [1] : []
        content {
          image        = var.image
          args         = local.args
          network_mode = "host"
          privileged   = var.privileged
          cap_add      = var.privileged ? [] : ["sys_admin"]
          security_opt = var.privileged ? [] : ["apparmor=unconfined"]

          # Unlike a mount block, this makes the directory on a client that has none yet.
          volumes = local.identity_is_mounted ? [] : ["${var.identity_dir}:${var.identity_dir}"]

          mount = concat(
            [for dir in local.volume_dirs : {
              type         = "bind"
              source       = dir
              target       = dir
              readonly     = false
              bind_options = [{ propagation = "rshared" }]
            }],
            [{
              type         = "bind"
              source       = var.plugin_dir
              target       = var.plugin_dir
              readonly     = true
              bind_options = [{ propagation = "rprivate" }]
            }],
          )
        }
      }

      # With this token, the driver reads Nomad's list of volumes through the Task API.
      identity {
        file = true
      }

      env {
        # The twin of --identity-file, which stops the start if the data directory's disk is not mounted.
        HOSTPATH_CSI_IDENTITY_FILE = local.has_identity ? local.identity_file : ""
        HOSTPATH_CSI_HTTP_LISTEN   = local.metrics ? "$${NOMAD_ADDR_metrics}" : ""
        # Where nomad-hostpath finds the command.
        HOSTPATH_CSI_BINARY = local.docker ? "hostpath-csi" : var.binary
      }

      # Volume IDs hold the node ID. Unlike the client's ID, its name survives a wipe of Nomad's data.
      # A client that is renamed keeps its old name in the meta hostpath_csi_node_id.
      template {
        destination = "local/node.env"
        env         = true
        data        = <<-EOT
          HOSTPATH_CSI_NODE_ID={{ or (env "meta.hostpath_csi_node_id") (env "node.unique.name") | toJSON }}
        EOT
      }

      csi_plugin {
        id                     = local.plugin_id
        type                   = "monolith"
        stage_publish_base_dir = local.docker ? "/local/csi" : "${var.nomad_client_dir}/csi/monolith/${local.plugin_id}"
      }

      # The driver compares this with the client's real directory, and refuses to start if they differ.
      meta {
        nomad_client_dir = var.nomad_client_dir
      }

      # Without a secret, the instance stands alone and opens no port for peers.
      template {
        destination = "local/cluster.env"
        env         = true
        data        = <<-EOT
          {{ if nomadVarExists "nomad/jobs/hostpath-csi" -}}
          HOSTPATH_CSI_PEER_LISTEN={{ env "NOMAD_ADDR_peer" }}
          HOSTPATH_CSI_PEERS=file:{{ env "NOMAD_TASK_DIR" }}/peers
          HOSTPATH_CSI_PEER_SECRET_FILE={{ env "NOMAD_SECRETS_DIR" }}/peer-secret
          HOSTPATH_CSI_OPERATOR=${var.operator}
          {{ end -}}
        EOT
      }

      template {
        destination = "secrets/peer-secret"
        perms       = "0600"
        change_mode = "noop"
        data        = local.peer_secret
      }

      template {
        destination = "local/peers"
        change_mode = "noop"
        data        = local.peers

        wait {
          min = "200ms"
          max = "1s"
        }
      }

      # Without the Nomad variable the driver still starts, and has no repository.
      dynamic "template" {
        for_each = var.backups ? [1] : []
        content {
          destination = "secrets/backups.env"
          perms       = "0600"
          env         = true
          data        = <<-EOT
            {{ if nomadVarExists "${local.backup_variable}" -}}
            {{ $files := print (env "NOMAD_SECRETS_DIR") "/backups" -}}
            HOSTPATH_CSI_BACKUP_REPOSITORY={{ with nomadVar "${local.backup_variable}" }}{{ with .repository }}{{ .Value | toJSON }}{{ end }}{{ end }}
            HOSTPATH_CSI_BACKUP_PASSWORD_FILE={{ $files }}/password
            HOSTPATH_CSI_BACKUP_ENV_FILE={{ $files }}/env
            HOSTPATH_CSI_BACKUP_OPTION="sftp.args=-i {{ $files }}/ssh_key -o GlobalKnownHostsFile={{ $files }}/known_hosts"
            {{ end -}}
          EOT
        }
      }

      dynamic "template" {
        for_each = local.backup_files
        content {
          destination = "secrets/backups/${template.value}"
          perms       = "0600"
          change_mode = "noop"
          data        = <<-EOT
            {{ if nomadVarExists "${local.backup_variable}" -}}
            {{ with nomadVar "${local.backup_variable}" }}{{ with .${template.value} }}{{ .Value }}{{ end }}{{ end }}
            {{ end -}}
          EOT
        }
      }

      resources {
        cpu    = 100
        memory = var.memory + (var.backups ? var.backup_memory : 0)
      }
    }
  }

  # One runs on each client, so that whichever client dies, another is there to lead at once. In a group of its own, it
  # cannot take the driver down with it.
  dynamic "group" {
    for_each = var.operator ? [1] : []
    labels   = ["operator"]

    content {
      restart {
        mode     = "delay"
        attempts = 5
        interval = "1m"
        delay    = "2s"
      }

      task "operator" {
        driver = var.driver

        dynamic "config" {
          for_each = local.docker ? [] : [1]
          content {
            command = local.operator_binary
            args    = local.operator_args
          }
        }

        dynamic "config" {
          for_each = local.docker ? [1] : []
          content {
            image        = var.image
            entrypoint   = ["hostpath-operator"]
            args         = local.operator_args
            network_mode = "host"
          }
        }

        identity {
          env = true
        }

        env {
          NOMAD_ADDR = "unix://$${NOMAD_SECRETS_DIR}/api.sock"
        }

        template {
          destination = "local/cluster.env"
          env         = true
          data        = <<-EOT
            {{ if nomadVarExists "nomad/jobs/hostpath-csi" -}}
            HOSTPATH_CSI_PEERS=file:{{ env "NOMAD_TASK_DIR" }}/peers
            {{ end -}}
          EOT
        }

        template {
          destination = "secrets/peer-secret"
          perms       = "0600"
          change_mode = "noop"
          data        = local.peer_secret
        }

        template {
          destination = "local/peers"
          change_mode = "noop"
          data        = local.peers

          wait {
            min = "200ms"
            max = "1s"
          }
        }

        resources {
          cpu    = 20
          memory = 128
        }
      }
    }
  }
}
