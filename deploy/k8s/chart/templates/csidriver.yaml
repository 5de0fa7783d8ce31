apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: {{ .Values.driverName }}
  labels:
    {{- include "hostpath-csi.labels" . | nindent 4 }}
spec:
  attachRequired: false
  podInfoOnMount: false
  storageCapacity: true
  # The default policy skips volumes that have no filesystem type, which directories don't.
  fsGroupPolicy: File
  volumeLifecycleModes: [Persistent]
