{{- define "hostpath-csi.labels" -}}
app.kubernetes.io/name: hostpath-csi
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{/* The name and labels of a namespaced object. Takes the root context and a suffix. */}}
{{- define "hostpath-csi.metadata" -}}
{{- $root := first . -}}
name: {{ $root.Release.Name }}-{{ last . }}
namespace: {{ $root.Release.Namespace }}
labels:
  {{- include "hostpath-csi.labels" $root | nindent 2 }}
{{- end }}

{{- define "hostpath-csi.peerSecret" -}}
{{ .Values.peers.existingSecret | default (printf "%s-peers" .Release.Name) }}
{{- end }}
