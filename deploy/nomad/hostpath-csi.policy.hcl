# Lets the driver see which namespaces have registered a volume, so that it can refuse another namespace's delete.
# Bind it to the driver's job, with that job's namespace:
#   nomad acl policy apply -namespace default -job hostpath-csi hostpath-csi deploy/nomad/hostpath-csi.policy.hcl

namespace "*" {
  capabilities = ["csi-list-volume", "csi-read-volume"]
}
