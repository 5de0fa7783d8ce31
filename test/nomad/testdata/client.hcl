data_dir = "/opt/nomad/data"

client {
  enabled           = true
  network_interface = "eth0"
  cpu_total_compute = 4000

  # Keep stopped allocations, and so their logs, however full the disk is.
  gc_disk_usage_threshold  = 100
  gc_inode_usage_threshold = 100

  options = {
    "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean,consul,vault"
    "driver.allowlist"     = "docker,exec,raw_exec"
  }

  chroot_env {
    "/opt/chroot"              = "/bin"
    "/opt/nomad/data/postgres" = "/" # only where postgres.sh has run
  }
}
