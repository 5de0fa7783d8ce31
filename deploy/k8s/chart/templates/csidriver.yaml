{{- /*
volumeLifecycleModes can never change. So a CSIDriver that has Ephemeral keeps it when inline volumes are turned off,
and it is the driver that refuses them.
*/}}
{{- $existing := lookup "storage.k8s.io/v1" "CSIDriver" "" .Values.driverName }}
{{- $inline := dig "spec" "volumeLifecycleModes" list $existing | has "Ephemeral" }}
{{- if .Values.inline.maxSize }}
  {{- if and $existing (not $inline) }}
    {{- fail (printf "Kubernetes cannot add inline volumes to a CSIDriver that exists: run `kubectl delete csidriver %s`, then this command again. Running pods keep their volumes, and new ones wait" .Values.driverName) }}
  {{- end }}
  {{- $inline = true }}
{{- end -}}
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: {{ .Values.driverName }}
  labels:
    {{- include "hostpath-csi.labels" . | nindent 4 }}
spec:
  attachRequired: false
  # Only with this does the kubelet tell the driver that a volume is inline.
  podInfoOnMount: {{ $inline }}
  storageCapacity: true
  # The default policy skips volumes that have no filesystem type, which directories don't.
  fsGroupPolicy: File
  volumeLifecycleModes: [Persistent{{ if $inline }}, Ephemeral{{ end }}]
