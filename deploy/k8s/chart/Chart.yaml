apiVersion: v2
name: hostpath-csi
description: A CSI driver that turns each node's own disks into volumes
type: application
version: 0.1.0
kubeVersion: ">=1.29.0-0"
