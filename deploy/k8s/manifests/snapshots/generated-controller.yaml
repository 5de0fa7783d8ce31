# Generated from the chart by 'make manifests'. Do not edit.
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: hostpath-csi-controller
  namespace: hostpath-csi
  labels:
    app.kubernetes.io/name: hostpath-csi
    app.kubernetes.io/instance: hostpath-csi
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: hostpath-csi
      app.kubernetes.io/instance: hostpath-csi
      app.kubernetes.io/component: controller
  template:
    metadata:
      labels:
        app.kubernetes.io/name: hostpath-csi
        app.kubernetes.io/instance: hostpath-csi
        app.kubernetes.io/component: controller
    spec:
      serviceAccountName: hostpath-csi-controller
      # Only the sidecars get the token, and only the gateway gets the peer secret.
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      priorityClassName: "system-cluster-critical"
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - effect: NoExecute
          key: node.kubernetes.io/not-ready
          operator: Exists
          tolerationSeconds: 30
        - effect: NoExecute
          key: node.kubernetes.io/unreachable
          operator: Exists
          tolerationSeconds: 30
      containers:
        - name: gateway
          image: "localhost/hostpath-csi:dev"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 600
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          args:
            - serve
            - --driver-name=hostpath.csi.local
            - --http-listen=:9808
            - --peers=dns:hostpath-csi-peers.hostpath-csi.svc:7443
            - --peer-secret-file=/etc/hostpath-csi/peers/secret
            - --log-level=info
            - --gateway
          env:
            # A pod's containers share /dev/shm. An emptyDir would make `kubectl drain` refuse to evict this pod.
            - {name: HOSTPATH_CSI_ENDPOINT, value: "unix:///dev/shm/csi.sock"}
          ports:
            - {name: http, containerPort: 9808}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            requests:
              cpu: 10m
              memory: 32Mi
          volumeMounts:
            - {name: peer-secret, mountPath: /etc/hostpath-csi/peers, readOnly: true}
        # It adds to the sidecars' calls what only the claim can tell, such as a wish to be restored.
        - name: proxy
          image: "localhost/hostpath-csi:dev"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          command: [hostpath-operator, proxy]
          args:
            - --listen=/dev/shm/proxy.sock
            - --gateway=/dev/shm/csi.sock
            - --namespace=hostpath-csi
            - --release=hostpath-csi
            - --driver-name=hostpath.csi.local
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            requests:
              cpu: 10m
              memory: 32Mi
          volumeMounts:
            - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
        - name: provisioner
          image: "registry.k8s.io/sig-storage/csi-provisioner:v6.4.1"
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            requests:
              cpu: 10m
              memory: 32Mi
          ports:
            - {name: provisioner, containerPort: 9809}
          livenessProbe:
            httpGet: {path: /healthz/leader-election, port: provisioner}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          volumeMounts:
            - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
          args:
            - --csi-address=/dev/shm/proxy.sock
            - --http-endpoint=:9809
            - --leader-election
            - --timeout=2m
            - --retry-interval-max=1m
            - --kube-api-qps=20
            - --kube-api-burst=40
            - --strict-topology
            - --immediate-topology=false
            - --extra-create-metadata
            - --enable-capacity
            - --capacity-ownerref-level=2
            - --capacity-poll-interval=30s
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
        - name: resizer
          image: "registry.k8s.io/sig-storage/csi-resizer:v2.3.1"
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            requests:
              cpu: 10m
              memory: 32Mi
          ports:
            - {name: resizer, containerPort: 9810}
          livenessProbe:
            httpGet: {path: /healthz/leader-election, port: resizer}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          volumeMounts:
            - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
          args:
            - --csi-address=/dev/shm/proxy.sock
            - --http-endpoint=:9810
            - --leader-election
            - --timeout=2m
            - --retry-interval-max=1m
            - --kube-api-qps=20
            - --kube-api-burst=40
            - --handle-volume-inuse-error=false
            - --extra-modify-metadata # For the proxy.
        - name: snapshotter
          image: "registry.k8s.io/sig-storage/csi-snapshotter:v8.7.0"
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            requests:
              cpu: 10m
              memory: 32Mi
          ports:
            - {name: snapshotter, containerPort: 9811}
          livenessProbe:
            httpGet: {path: /healthz/leader-election, port: snapshotter}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          volumeMounts:
            - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
          args:
            - --csi-address=/dev/shm/csi.sock
            - --http-endpoint=:9811
            - --leader-election
            - --timeout=2m
            - --retry-interval-max=1m
            - --kube-api-qps=20
            - --kube-api-burst=40
            - --feature-gates=CSIVolumeGroupSnapshot=false
      volumes:
        - name: peer-secret
          secret: {secretName: "hostpath-csi-peers", defaultMode: 288} # 0440
        - name: token
          projected:
            sources:
              - serviceAccountToken: {path: token}
              - configMap:
                  name: kube-root-ca.crt
                  items: [{key: ca.crt, path: ca.crt}]
              - downwardAPI:
                  items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]
