# Generated from the chart by 'make manifests'. Do not edit.
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: hostpath-csi-peers
  namespace: hostpath-csi
  labels:
    app.kubernetes.io/name: hostpath-csi
    app.kubernetes.io/instance: hostpath-csi
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: hostpath-csi
      app.kubernetes.io/instance: hostpath-csi
      app.kubernetes.io/component: node
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: hostpath-csi
              app.kubernetes.io/instance: hostpath-csi
      ports:
        - port: 7443
    - ports:
        - port: 9808
---
apiVersion: v1
kind: ResourceQuota
metadata:
  name: hostpath-csi-priority
  namespace: hostpath-csi
  labels:
    app.kubernetes.io/name: hostpath-csi
    app.kubernetes.io/instance: hostpath-csi
spec:
  # It must exist, and is not meant to limit anything.
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: ["system-cluster-critical","system-node-critical"]}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: hostpath-csi-operator
  namespace: hostpath-csi
  labels:
    app.kubernetes.io/name: hostpath-csi
    app.kubernetes.io/instance: hostpath-csi
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: hostpath-csi-controller
  namespace: hostpath-csi
  labels:
    app.kubernetes.io/name: hostpath-csi
    app.kubernetes.io/instance: hostpath-csi
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: hostpath-block
  labels:
    app.kubernetes.io/name: hostpath-csi
    app.kubernetes.io/instance: hostpath-csi
provisioner: hostpath.csi.local
allowVolumeExpansion: true
reclaimPolicy: Delete
volumeBindingMode: WaitForFirstConsumer
parameters:
  plugin: image
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: hostpath-dir
  labels:
    app.kubernetes.io/name: hostpath-csi
    app.kubernetes.io/instance: hostpath-csi
provisioner: hostpath.csi.local
allowVolumeExpansion: true
reclaimPolicy: Delete
volumeBindingMode: WaitForFirstConsumer
parameters:
  mode: "0777"
  plugin: mkdir
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: hostpath-ext4
  labels:
    app.kubernetes.io/name: hostpath-csi
    app.kubernetes.io/instance: hostpath-csi
provisioner: hostpath.csi.local
allowVolumeExpansion: true
reclaimPolicy: Delete
volumeBindingMode: WaitForFirstConsumer
parameters:
  csi.storage.k8s.io/fstype: ext4
  mode: "0777"
  plugin: image
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: hostpath-protected
  labels:
    app.kubernetes.io/name: hostpath-csi
    app.kubernetes.io/instance: hostpath-csi
provisioner: hostpath.csi.local
allowVolumeExpansion: true
reclaimPolicy: Delete
volumeBindingMode: WaitForFirstConsumer
parameters:
  csi.storage.k8s.io/fstype: ext4
  mode: "0777"
  plugin: image
  snapshot-schedule: hourly=24,daily=7
  standbys: "1"
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: hostpath-quota
  labels:
    app.kubernetes.io/name: hostpath-csi
    app.kubernetes.io/instance: hostpath-csi
provisioner: hostpath.csi.local
allowVolumeExpansion: true
reclaimPolicy: Delete
volumeBindingMode: WaitForFirstConsumer
parameters:
  mode: "0777"
  plugin: quota
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: hostpath-xfs
  labels:
    app.kubernetes.io/name: hostpath-csi
    app.kubernetes.io/instance: hostpath-csi
provisioner: hostpath.csi.local
allowVolumeExpansion: true
reclaimPolicy: Delete
volumeBindingMode: WaitForFirstConsumer
parameters:
  csi.storage.k8s.io/fstype: xfs
  mode: "0777"
  plugin: image
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: hostpath-csi-operator
  labels:
    app.kubernetes.io/name: hostpath-csi
    app.kubernetes.io/instance: hostpath-csi
rules:
  # To label each volume's homes.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch, patch]
  # To see that a node has stopped its heartbeats.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get]
  # To free a workload from a lost node.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, delete]
  # A PersistentVolume's affinity changes only by replacing it.
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses]
    verbs: [get, list, watch]
  # To show tenants their scheduled snapshots and backups.
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshots]
    verbs: [get, list, watch, create, delete]
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshotcontents]
    verbs: [get, list, watch, create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: hostpath-csi-controller
  labels:
    app.kubernetes.io/name: hostpath-csi
    app.kubernetes.io/instance: hostpath-csi
rules:
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, list, watch, update]
  - apiGroups: [""]
    resources: [persistentvolumeclaims/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses, csinodes, volumeattributesclasses]
    verbs: [get, list, watch]
  # The provisioner watches snapshots wherever their CRDs exist, whether or not this driver takes any.
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshots]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: hostpath-csi-operator
  labels:
    app.kubernetes.io/name: hostpath-csi
    app.kubernetes.io/instance: hostpath-csi
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: hostpath-csi-operator
subjects:
  - kind: ServiceAccount
    name: hostpath-csi-operator
    namespace: hostpath-csi
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: hostpath-csi-controller
  labels:
    app.kubernetes.io/name: hostpath-csi
    app.kubernetes.io/instance: hostpath-csi
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: hostpath-csi-controller
subjects:
  - kind: ServiceAccount
    name: hostpath-csi-controller
    namespace: hostpath-csi
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: hostpath-csi-operator
  namespace: hostpath-csi
  labels:
    app.kubernetes.io/name: hostpath-csi
    app.kubernetes.io/instance: hostpath-csi
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [hostpath-csi-operator]
    verbs: [update]
  # The copy of a PersistentVolume that is being replaced.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, create, update, delete]
  - apiGroups: [""]
    resources: [podtemplates]
    resourceNames: [hostpath-csi-guard]
    verbs: [get]
  - apiGroups: [""]
    resources: [pods]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: hostpath-csi-controller
  namespace: hostpath-csi
  labels:
    app.kubernetes.io/name: hostpath-csi
    app.kubernetes.io/instance: hostpath-csi
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update]
  - apiGroups: [storage.k8s.io]
    resources: [csistoragecapacities]
    verbs: [get, list, watch, create, update, delete]
  # To find the Deployment, which owns the capacity objects.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get]
  - apiGroups: [apps]
    resources: [replicasets]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: hostpath-csi-operator
  namespace: hostpath-csi
  labels:
    app.kubernetes.io/name: hostpath-csi
    app.kubernetes.io/instance: hostpath-csi
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: hostpath-csi-operator
subjects:
  - kind: ServiceAccount
    name: hostpath-csi-operator
    namespace: hostpath-csi
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: hostpath-csi-controller
  namespace: hostpath-csi
  labels:
    app.kubernetes.io/name: hostpath-csi
    app.kubernetes.io/instance: hostpath-csi
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: hostpath-csi-controller
subjects:
  - kind: ServiceAccount
    name: hostpath-csi-controller
    namespace: hostpath-csi
---
apiVersion: v1
kind: Service
metadata:
  name: hostpath-csi-peers
  namespace: hostpath-csi
  labels:
    app.kubernetes.io/name: hostpath-csi
    app.kubernetes.io/instance: hostpath-csi
spec:
  clusterIP: None
  # A node that is down must stay listed, so that nobody concludes that it holds nothing.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: hostpath-csi
    app.kubernetes.io/instance: hostpath-csi
    app.kubernetes.io/component: node
  ports:
    - {name: peers, port: 7443}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: hostpath-csi-node
  namespace: hostpath-csi
  labels:
    app.kubernetes.io/name: hostpath-csi
    app.kubernetes.io/instance: hostpath-csi
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: hostpath-csi
      app.kubernetes.io/instance: hostpath-csi
      app.kubernetes.io/component: node
  template:
    metadata:
      labels:
        app.kubernetes.io/name: hostpath-csi
        app.kubernetes.io/instance: hostpath-csi
        app.kubernetes.io/component: node
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 90
      priorityClassName: "system-node-critical"
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        - name: driver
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
            - "--kubelet-dir=/var/lib/kubelet"
            - --peer-listen=:7443
            - --operator=true
            - --overcommit=1
            - "--reserve=5%"
            - --plugin-timeout=60s
          # In the environment, so that commands run by `kubectl exec` have them too.
          env:
            - name: HOSTPATH_CSI_ENDPOINT
              value: "unix:///var/lib/kubelet/plugins/hostpath.csi.local/csi.sock"
            - name: HOSTPATH_CSI_DATA_DIR
              value: "/var/lib/hostpath-csi"
            # The twin of --identity-file, which stops the start if the data directory's disk is not mounted.
            - name: HOSTPATH_CSI_IDENTITY_FILE
              value: "/var/lib/kubelet/plugins/hostpath.csi.local/identity"
            - name: HOSTPATH_CSI_PLUGIN_DIR
              value: "/etc/hostpath-csi/plugins"
            - name: HOSTPATH_CSI_NODE_ID
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          ports:
            - {name: peers, containerPort: 7443}
            - {name: http, containerPort: 9808}
          securityContext:
            privileged: true
          # The default path would make a file in the host's /dev.
          terminationMessagePath: /run/termination-log
          resources:
            requests:
              cpu: 20m
              memory: 64Mi
          volumeMounts:
            - {name: dev, mountPath: /dev}
            - {name: peer-secret, mountPath: /etc/hostpath-csi/peers, readOnly: true}
            - {name: registry, mountPath: "/var/lib/kubelet/plugins_registry"}
            - {name: shared-0, mountPath: "/var/lib/hostpath-csi", mountPropagation: Bidirectional}
            - {name: shared-1, mountPath: "/var/lib/kubelet/plugins", mountPropagation: Bidirectional}
            - {name: shared-2, mountPath: "/var/lib/kubelet/pods", mountPropagation: Bidirectional}
      volumes:
        - name: dev
          hostPath: {path: /dev, type: Directory}
        - name: peer-secret
          secret: {secretName: "hostpath-csi-peers", defaultMode: 256} # 0400
        - name: registry
          hostPath: {path: "/var/lib/kubelet/plugins_registry", type: Directory}
        - name: shared-0
          hostPath: {path: "/var/lib/hostpath-csi", type: DirectoryOrCreate}
        - name: shared-1
          hostPath: {path: "/var/lib/kubelet/plugins", type: Directory}
        - name: shared-2
          hostPath: {path: "/var/lib/kubelet/pods", type: Directory}
---
# One runs on each node, so that whichever node dies, another is there to lead at once.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: hostpath-csi-operator
  namespace: hostpath-csi
  labels:
    app.kubernetes.io/name: hostpath-csi
    app.kubernetes.io/instance: hostpath-csi
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: hostpath-csi
      app.kubernetes.io/instance: hostpath-csi
      app.kubernetes.io/component: operator
  template:
    metadata:
      labels:
        app.kubernetes.io/name: hostpath-csi
        app.kubernetes.io/instance: hostpath-csi
        app.kubernetes.io/component: operator
    spec:
      serviceAccountName: hostpath-csi-operator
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
        - operator: Exists
      containers:
        - name: operator
          image: "localhost/hostpath-csi:dev"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          command: [hostpath-operator, run]
          args:
            - --orchestrator=kubernetes
            - --namespace=hostpath-csi
            - --release=hostpath-csi
            - --driver-name=hostpath.csi.local
            - --replace-after=10m
            - --peers=dns:hostpath-csi-peers.hostpath-csi.svc:7443
            - --peer-secret-file=/etc/hostpath-csi/peers/secret
            - --log-level=info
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
      volumes:
        - name: peer-secret
          secret: {secretName: "hostpath-csi-peers", defaultMode: 288} # 0440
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
---
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: hostpath.csi.local
  labels:
    app.kubernetes.io/name: hostpath-csi
    app.kubernetes.io/instance: hostpath-csi
spec:
  attachRequired: false
  # Only with this does the kubelet tell the driver that a volume is inline.
  podInfoOnMount: false
  storageCapacity: true
  # The default policy skips volumes that have no filesystem type, which directories don't.
  fsGroupPolicy: File
  volumeLifecycleModes: [Persistent]
---
# The operator keeps one such pod on each node with standbys. A drain waits for it, and so for the node's handovers.
apiVersion: v1
kind: PodTemplate
metadata:
  name: hostpath-csi-guard
  namespace: hostpath-csi
  labels:
    app.kubernetes.io/name: hostpath-csi
    app.kubernetes.io/instance: hostpath-csi
template:
  metadata:
    labels:
      app.kubernetes.io/name: hostpath-csi-guard
      app.kubernetes.io/instance: hostpath-csi
  spec:
    automountServiceAccountToken: false
    terminationGracePeriodSeconds: 120
    priorityClassName: "system-cluster-critical"
    tolerations:
      - operator: Exists
    enableServiceLinks: false
    securityContext:
      runAsNonRoot: true
      runAsUser: 65532
      runAsGroup: 65532
      fsGroup: 65532
      seccompProfile: {type: RuntimeDefault}
    containers:
      - name: guard
        image: "localhost/hostpath-csi:dev"
        imagePullPolicy: IfNotPresent
        # As a container's first process, it ignores the signal to stop.
        command: [sleep, infinity]
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
        resources:
          requests:
            cpu: 1m
            memory: 4Mi
