kubeletDir: /var/snap/microk8s/common/var/lib/kubelet
disks:
  fast: /srv/fast
  scratch: /srv/scratch
controller:
  replicas: 2
  spread: required
plugins:
  hostDir: /srv/plugins
  useHostTools: true
storageClasses:
  hostpath-quota: null
  wrapper:
    default: true
    parameters: {plugin: wrapper}
