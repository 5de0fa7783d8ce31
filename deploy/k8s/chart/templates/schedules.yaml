{{- if include "hostpath-csi.schedules" . }}
{{- range $name, $schedule := .Values.schedules.classes }}
{{- if $schedule }}
---
apiVersion: storage.k8s.io/v1
kind: VolumeAttributesClass
metadata:
  name: {{ $.Release.Name }}-{{ $name }}
  labels:
    {{- include "hostpath-csi.labels" $ | nindent 4 }}
  annotations:
    # Kubernetes holds back the deletion of a class that a claim names, which would hang an uninstall.
    helm.sh/resource-policy: keep
driverName: {{ $.Values.driverName }}
parameters:
  # The long form of the key also works for the volumes of executable plugins.
  {{- $parts := kindIs "map" $schedule | ternary $schedule (dict "snapshots" $schedule) }}
  {{- with $parts.snapshots }}
  hostpath.csi.local/snapshot-schedule: {{ quote . }}
  {{- end }}
  {{- with $parts.backups }}
  hostpath.csi.local/backup-schedule: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
