# For servers and clients. Nothing here may call out: no update check, Consul or Vault.
disable_update_check = true
log_level            = "info"

acl {
  enabled = true
}

consul {
  auto_advertise   = false
  server_auto_join = false
  client_auto_join = false
}
