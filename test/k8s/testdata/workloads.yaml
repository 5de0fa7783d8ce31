{{define "claimSpec" -}}
{
  storageClassName: {{.Class}},
  accessModes: [{{or .Access "ReadWriteOnce"}}],
  {{if .Block}}volumeMode: Block,{{end}}
  {{with .Snapshot}}dataSource: {apiGroup: snapshot.storage.k8s.io, kind: VolumeSnapshot, name: {{.}} },{{end}}
  {{with .Clone}}dataSource: {kind: PersistentVolumeClaim, name: {{.}} },{{end}}
  resources: {requests: {storage: {{or .Size "64Mi"}} } } }
{{- end}}

{{define "claim"}}
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: {{.Name}} {{- with .Restore}}, annotations: {hostpath.csi.local/restore: {{.}} }{{end}} }
spec: {{template "claimSpec" .}}
{{end}}

{{define "snapshot"}}
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshot
metadata: {name: {{.Name}} }
spec: {source: {persistentVolumeClaimName: {{.Claim}} } }
{{end}}

{{define "class"}}
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: {{.Name}} }
provisioner: hostpath.csi.local
volumeBindingMode: {{if .Immediate}}Immediate{{else}}WaitForFirstConsumer{{end}}
parameters: { {{.Parameters}} }
{{end}}

{{define "attributesClass"}}
apiVersion: storage.k8s.io/v1
kind: VolumeAttributesClass
metadata: {name: {{.Name}} }
driverName: hostpath.csi.local
parameters: {snapshot-schedule: "{{.Schedule}}"}
{{end}}

{{define "pod"}}
apiVersion: v1
kind: Pod
metadata: {name: {{.Name}} }
spec:
  terminationGracePeriodSeconds: 1
  automountServiceAccountToken: false
  {{with .Node}}nodeSelector: {kubernetes.io/hostname: {{.}} }{{end}}
  {{with .Prefer}}
  affinity:
    nodeAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
        - weight: 100
          preference: {matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [{{.}}]}]}
  {{end}}
  securityContext:
    runAsUser: {{.User}}
    runAsGroup: {{.User}}
    {{with .FSGroup}}fsGroup: {{.}}{{end}}
  containers:
    - name: shell
      image: busybox:1
      command: [sleep, "1000000"]
      {{if .Block}}
      volumeDevices: [{name: data, devicePath: /dev/data}]
      {{else}}
      volumeMounts: [{name: data, mountPath: /data, subPath: "{{.SubPath}}"}]
      {{end}}
  volumes:
    - name: data
      {{with .Ephemeral}}
      ephemeral:
        volumeClaimTemplate:
          spec: {{template "claimSpec" .}}
      {{else with .Inline}}
      csi: {driver: hostpath.csi.local, volumeAttributes: { {{.}} } }
      {{else}}
      persistentVolumeClaim: {claimName: {{or .Claim .Name}}, readOnly: {{.ReadOnly}} }
      {{end}}
{{end}}

{{define "postgres"}}
apiVersion: v1
kind: Pod
metadata: {name: {{.Name}} }
spec:
  containers:
    - name: postgres
      image: postgres:15
      env: [{name: PGDATA, value: /data/postgres}]
      volumeMounts: [{name: data, mountPath: /data}]
  volumes:
    - name: data
      persistentVolumeClaim: {claimName: {{.Name}} }
{{end}}
