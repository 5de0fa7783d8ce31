{{- $several := gt (int .Values.controller.replicas) 1 -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "hostpath-csi.metadata" (list . "controller") | nindent 2 }}
spec:
  replicas: {{ .Values.controller.replicas }}
  {{- if .Values.controller.updateStrategy }}
  strategy: {{ toJson .Values.controller.updateStrategy }}
  {{- else if $several }}
  # An old replica goes first, since its node may be the only one that is free for the new.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  {{- end }}
  selector:
    matchLabels:
      {{- include "hostpath-csi.selector" . | nindent 6 }}
      app.kubernetes.io/component: controller
  template:
    metadata:
      {{- include "hostpath-csi.podMetadata" (list . "controller") | nindent 6 }}
    spec:
      serviceAccountName: {{ .Release.Name }}-controller
      # Only the sidecars get the token, and only the gateway gets the peer secret.
      automountServiceAccountToken: false
      {{- include "hostpath-csi.unprivilegedPod" . | nindent 6 }}
      {{- $placement := deepCopy .Values.controller }}
      {{- $spread := .Values.controller.spread }}
      {{- if and $several (ne $spread "none") }}
      {{- $labels := include "hostpath-csi.selector" . | fromYaml | merge (dict "app.kubernetes.io/component" "controller") }}
      {{- $term := dict "topologyKey" "kubernetes.io/hostname" "labelSelector" (dict "matchLabels" $labels) }}
      {{- $term = eq $spread "required" | ternary $term (dict "weight" 100 "podAffinityTerm" $term) }}
      {{- $apart := dict "podAntiAffinity" (dict (printf "%sDuringSchedulingIgnoredDuringExecution" $spread) (list $term)) }}
      {{- $placement = merge $placement (dict "affinity" $apart) }}
      {{- end }}
      {{- include "hostpath-csi.placement" $placement | nindent 6 }}
      containers:
        - name: gateway
          {{- include "hostpath-csi.driver" . | nindent 10 }}
            - --gateway
          env:
            # A pod's containers share /dev/shm. An emptyDir would make `kubectl drain` refuse to evict this pod.
            - {name: HOSTPATH_CSI_ENDPOINT, value: "unix:///dev/shm/csi.sock"}
            {{- range .Values.controller.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: http, containerPort: {{ .Values.httpPort }}}
          {{- include "hostpath-csi.unprivileged" .Values.controller.resources | nindent 10 }}
          volumeMounts:
            - {name: peer-secret, mountPath: /etc/hostpath-csi/peers, readOnly: true}
        {{- if .Values.operator.enabled }}
        # It adds to the sidecars' calls what only the claim can tell, such as a wish to be restored.
        - name: proxy
          image: {{ include "hostpath-csi.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          terminationMessagePolicy: FallbackToLogsOnError
          command: [hostpath-operator, proxy]
          args:
            - --listen=/dev/shm/proxy.sock
            - --gateway=/dev/shm/csi.sock
            - --namespace={{ .Release.Namespace }}
            - --release={{ .Release.Name }}
            - --driver-name={{ .Values.driverName }}
          {{- include "hostpath-csi.unprivileged" .Values.controller.resources | nindent 10 }}
          volumeMounts:
            - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
        {{- end }}
        {{- include "hostpath-csi.sidecar" (list . "provisioner" 1) | nindent 8 }}
            - --strict-topology
            - --immediate-topology=false
            - --extra-create-metadata
            - --enable-capacity
            - --capacity-ownerref-level=2
            - --capacity-poll-interval={{ include "hostpath-csi.goDuration" .Values.controller.capacityPollInterval }}
            - --capacity-threads=4
            - --kube-api-capacity-qps=10
            - --kube-api-capacity-burst=20
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
        {{- include "hostpath-csi.sidecar" (list . "resizer" 2) | nindent 8 }}
            - --handle-volume-inuse-error=false
            {{- if .Values.operator.enabled }}
            - --extra-modify-metadata # For the proxy.
            {{- end }}
        {{- if include "hostpath-csi.snapshots" . }}
        {{- include "hostpath-csi.sidecar" (list . "snapshotter" 3) | nindent 8 }}
            - --feature-gates=CSIVolumeGroupSnapshot={{ include "hostpath-csi.groups" . | empty | not }}
        {{- end }}
      volumes:
        - name: peer-secret
          secret: {secretName: {{ include "hostpath-csi.peerSecret" . | quote }}, defaultMode: 288} # 0440
        - name: token
          projected:
            sources:
              - serviceAccountToken: {path: token}
              - configMap:
                  name: kube-root-ca.crt
                  items: [{key: ca.crt, path: ca.crt}]
              - downwardAPI:
                  items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]
{{- if and $several .Values.controller.maxUnavailable }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "hostpath-csi.metadata" (list . "controller") | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.controller.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "hostpath-csi.selector" . | nindent 6 }}
      app.kubernetes.io/component: controller
{{- end }}
