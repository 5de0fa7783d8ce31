{{/* Each of these is not empty if its feature is on. */}}

{{/* Takes the root context, a value of true, false or auto, and the API that auto looks for. */}}
{{- define "hostpath-csi.wanted" -}}
{{- $wanted := toString (index . 1) }}
{{- if or (eq $wanted "true") (and (eq $wanted "auto") ((first .).Capabilities.APIVersions.Has (last .))) }}on{{ end }}
{{- end }}

{{- define "hostpath-csi.snapshots" -}}
{{ include "hostpath-csi.wanted" (list . .Values.snapshots.enabled "snapshot.storage.k8s.io/v1") }}
{{- end }}

{{- define "hostpath-csi.groups" -}}
{{- $wanted := .Values.snapshots.groups }}
{{- if include "hostpath-csi.snapshots" . }}
  {{- include "hostpath-csi.wanted" (list . $wanted "groupsnapshot.storage.k8s.io/v1") }}
{{- else if eq (toString $wanted) "true" }}
  {{- fail "snapshots.groups=true needs snapshots, which are off: install their CRDs, or set snapshots.enabled=true" }}
{{- end }}
{{- end }}

{{/* The sidecars need no flag for this: they look for the same API when they start. */}}
{{- define "hostpath-csi.schedules" -}}
{{ include "hostpath-csi.wanted" (list . .Values.schedules.enabled "storage.k8s.io/v1/VolumeAttributesClass") }}
{{- end }}
