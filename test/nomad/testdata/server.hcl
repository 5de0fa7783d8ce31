server {
  enabled          = true
  bootstrap_expect = 1
  heartbeat_grace  = "2m" # A busy machine must not lose its clients.
}
