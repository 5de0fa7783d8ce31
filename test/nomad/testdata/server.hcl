server {
  enabled          = true
  bootstrap_expect = 1
}
