{{- $backups := .Values.backups }}
{{- if and $backups.repository $backups.existingSecret }}
  {{- fail "set backups.repository or backups.existingSecret, not both: that Secret names a repository itself" }}
{{- else if and (not $backups.repository) (not $backups.existingSecret) (or $backups.password $backups.env) }}
  {{- fail "backups.repository is empty, which would turn backups off: set it, or also drop backups.password and backups.env" }}
{{- else if $backups.repository }}
{{- $name := printf "%s-repository" .Release.Name }}
{{- $kept := lookup "v1" "Secret" .Release.Namespace $name | dig "data" "password" "" }}
{{- if and $kept $backups.password (ne $kept (b64enc $backups.password)) }}
  {{- fail (printf "the backups so far need the password that the Secret %s has, so it was not replaced: give that one, or save it and then delete the Secret" $name) }}
{{- end }}
{{- $env := "" }}
{{- range $name, $value := $backups.env }}{{ $env = printf "%s%s='%s'\n" $env $name $value }}{{ end }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "hostpath-csi.metadata" (list . "repository") | nindent 2 }}
data:
  repository: {{ b64enc $backups.repository | quote }}
  password: {{ required "backups.repository needs backups.password: keep a copy of it outside the cluster" $backups.password | b64enc | quote }}
  env: {{ b64enc $env | quote }}
{{- end }}
