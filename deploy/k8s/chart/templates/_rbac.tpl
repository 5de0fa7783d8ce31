{{/* Gives the controller the role of the same name. Takes the root context, the role's kind and its suffix. */}}
{{- define "hostpath-csi.binding" -}}
{{- $root := first . }}
{{- $kind := index . 1 -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $root.Release.Name }}-{{ last . }}
  {{- if eq $kind "Role" }}
  namespace: {{ $root.Release.Namespace }}
  {{- end }}
  labels:
    {{- include "hostpath-csi.labels" $root | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ $root.Release.Name }}-{{ last . }}
subjects:
  - kind: ServiceAccount
    name: {{ $root.Release.Name }}-controller
    namespace: {{ $root.Release.Namespace }}
{{- end }}
