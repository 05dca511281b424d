# Rendered from deploy/chart by `make manifests`. Change the chart, not this file.
---
# An agent hears the controller and other agents, and calls only other agents, for transfers.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: berth-node
  namespace: "berth"
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: node
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: berth
      app.kubernetes.io/instance: "berth"
      app.kubernetes.io/component: node
  policyTypes: [Ingress, Egress]
  ingress:
    - ports:
        - {port: 7443, protocol: TCP}
      from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: berth
              app.kubernetes.io/instance: "berth"
              app.kubernetes.io/component: controller
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: berth
              app.kubernetes.io/instance: "berth"
              app.kubernetes.io/component: node
    - ports:
        - {port: 9811, protocol: TCP}
      from: []
  egress:
    - ports:
        - {port: 7443, protocol: TCP}
      to:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: berth
              app.kubernetes.io/instance: "berth"
              app.kubernetes.io/component: node
---
# No selector names the API server, so the controller's egress and its webhook stay open.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: berth-controller
  namespace: "berth"
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: controller
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: berth
      app.kubernetes.io/instance: "berth"
      app.kubernetes.io/component: controller
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {port: 9811, protocol: TCP}
      from: []
    - ports:
        - {port: 9443, protocol: TCP}
---
# GKE admits pods of these classes outside kube-system only where a quota names them. It limits nothing.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: berth-priority
  namespace: "berth"
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: priority
spec:
  hard: {pods: 1G}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: ["system-node-critical","system-cluster-critical"]}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: berth-controller
  namespace: "berth"
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: controller
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: berth
      app.kubernetes.io/instance: "berth"
      app.kubernetes.io/component: controller
---
# The agents' account has no rights. Its tokens only prove to the controller which node a pod is on.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: berth-node
  namespace: "berth"
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: node
automountServiceAccountToken: false
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: berth-controller
  namespace: "berth"
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: controller
---
apiVersion: v1
kind: ConfigMap
metadata: {name: berth-node, namespace: "berth"}
data:
  berth.yaml: "{\"pools\":[{\"dir\":\"/var/lib/berth/pools/default\",\"name\":\"default\"}]}"
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: "berth"
  annotations:
    storageclass.kubernetes.io/is-default-class: "false"
provisioner: berth.csi.local
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
reclaimPolicy: Delete
parameters:
  csi.storage.k8s.io/fstype: ext4
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: berth-operator
rules:
  - {apiGroups: [""], resources: [persistentvolumes, persistentvolumeclaims], verbs: [get, list, create, patch, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, create, delete]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [resourcequotas], verbs: [list]}
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: berth-controller
rules:
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch, create, patch, delete]}
  # It makes a claim again that has never been used, and was bound where its pod's other claims do not fit.
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch, update, patch, create, delete]}
  - {apiGroups: [""], resources: [persistentvolumeclaims/status], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
  - {apiGroups: [""], resources: [nodes, pods], verbs: [get, list, watch]}
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  # Its UID is the cluster's identity.
  - {apiGroups: [""], resources: [namespaces], resourceNames: [kube-system], verbs: [get]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  - {apiGroups: [admissionregistration.k8s.io], resources: [mutatingwebhookconfigurations], resourceNames: [berth-pods], verbs: [get, patch]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses, csinodes, volumeattributesclasses], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: berth-controller
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: berth-controller}
subjects:
  - {kind: ServiceAccount, name: berth-controller, namespace: "berth"}
---
# What `kubectl berth` needs. The chart binds them to nobody.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: berth-operator
  namespace: "berth"
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: operator
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [pods/portforward], verbs: [get, create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: berth-controller
  namespace: "berth"
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: controller
rules:
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  # The authority. A right to create cannot be limited to a name.
  - {apiGroups: [""], resources: [secrets, configmaps], verbs: [create]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [berth-authority], verbs: [get]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [berth-authority], verbs: [get, update]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update]}
  - {apiGroups: [storage.k8s.io], resources: [csistoragecapacities], verbs: [get, list, watch, create, update, delete]}
  # The provisioner looks up its Deployment, to make it the owner of the capacity objects.
  - {apiGroups: [apps], resources: [replicasets], verbs: [get]}
  - {apiGroups: [""], resources: [podtemplates], verbs: [get]}
  - {apiGroups: [""], resources: [pods], verbs: [create, patch, delete]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [create, patch, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: berth-controller
  namespace: "berth"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: berth-controller}
subjects:
  - {kind: ServiceAccount, name: berth-controller, namespace: "berth"}
---
apiVersion: v1
kind: Service
metadata:
  name: berth-controller
  namespace: "berth"
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: controller
spec:
  selector:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: controller
  ports:
    - {name: webhook, port: 443, targetPort: 9443}
---
# Only for its EndpointSlices, where the controller finds the agents.
apiVersion: v1
kind: Service
metadata:
  name: berth-node
  namespace: "berth"
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: node
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: node
  ports:
    - {name: agent, port: 7443, targetPort: agent}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: berth-node
  namespace: "berth"
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: node
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: berth
      app.kubernetes.io/instance: "berth"
      app.kubernetes.io/component: node
      berth.csi.local/group: node
  updateStrategy:
    # Volumes stay mounted while an agent restarts, so several may go at once.
    rollingUpdate: {maxUnavailable: 25%}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: berth
        app.kubernetes.io/instance: "berth"
        app.kubernetes.io/component: node
        berth.csi.local/group: node
      annotations:
        berth.csi.local/config: b0ade68d4440bbb2f31d54762ea7111c65a3f05967bf2228ff231585fb911043
        # The agent must outlast the pods of a node that is scaled down, to send their data on.
        cluster-autoscaler.kubernetes.io/enable-ds-eviction: "false"
    spec:
      automountServiceAccountToken: false
      serviceAccountName: "berth-node"
      enableServiceLinks: false
      terminationGracePeriodSeconds: 120
      priorityClassName: system-node-critical
      tolerations:
      - operator: Exists
      containers:
        - name: berth
          image: "berth:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - node
            - --node-id=$(NODE_NAME)
            - --listen=$(POD_IP):7443
            - "--state-dir=/var/lib/berth"
            - --config=/etc/berth/config/berth.yaml
            - --token-file=/etc/berth/token/token
            - --authority-file=/etc/berth/authority/ca.crt
            - --longest-freeze=30s
            - --abandon-after=1h
            - --keep-old-copies-for=168h
            - --driver-name=berth.csi.local
            - --tls-dir=/etc/berth/tls
            - --metrics-listen=$(POD_IP):9811
            - --log-level=info
            - --log-format=text
          env:
            - {name: CSI_ENDPOINT, value: "unix:///var/lib/kubelet/plugins/berth.csi.local/csi.sock"}
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          ports:
            - {name: agent, containerPort: 7443}
            - {name: metrics, containerPort: 9811}
          startupProbe:
            exec: {command: [berth, probe]}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            exec: {command: [berth, probe]}
            periodSeconds: 30
            timeoutSeconds: 10
          resources:
            requests:
              cpu: 10m
              memory: 32Mi
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: kubelet, mountPath: "/var/lib/kubelet", mountPropagation: Bidirectional}
            - {name: state, mountPath: "/var/lib/berth", mountPropagation: HostToContainer}
            - {name: dev, mountPath: /dev}
            # A pod's own /sys is read-only, and shows no other pod's cgroup.
            - {name: sys, mountPath: /sys}
            - {name: cgroup, mountPath: /sys/fs/cgroup}
            - {name: config, mountPath: /etc/berth/config, readOnly: true}
            - {name: tls, mountPath: /etc/berth/tls, readOnly: true}
            - {name: token, mountPath: /etc/berth/token, readOnly: true}
            - {name: authority, mountPath: /etc/berth/authority, readOnly: true}
        - name: registrar
          image: "registry.k8s.io/sig-storage/csi-node-driver-registrar:v2.17.0"
          imagePullPolicy: IfNotPresent
          args:
            - --csi-address=/csi/csi.sock
            - "--kubelet-registration-path=/var/lib/kubelet/plugins/berth.csi.local/csi.sock"
            - --timeout=10s
          resources:
            requests:
              cpu: 5m
              memory: 24Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            # SELinux keeps an ordinary container from a privileged one's socket.
            seLinuxOptions: {type: spc_t}
          volumeMounts:
            - {name: socket, mountPath: /csi}
            - {name: registration, mountPath: /registration}
      volumes:
        - {name: kubelet, hostPath: {path: "/var/lib/kubelet", type: Directory}}
        - {name: socket, hostPath: {path: "/var/lib/kubelet/plugins/berth.csi.local", type: DirectoryOrCreate}}
        - {name: registration, hostPath: {path: "/var/lib/kubelet/plugins_registry", type: Directory}}
        - {name: state, hostPath: {path: "/var/lib/berth", type: DirectoryOrCreate}}
        - {name: dev, hostPath: {path: /dev, type: Directory}}
        - {name: sys, hostPath: {path: /sys, type: Directory}}
        - {name: cgroup, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        - {name: config, configMap: {name: berth-node}}
        - {name: tls, secret: {secretName: "berth-node-tls", defaultMode: 256, optional: true}}
        - name: token
          projected:
            defaultMode: 256
            sources:
              - serviceAccountToken: {path: token, audience: berth.csi.local/agent, expirationSeconds: 600}
        - {name: authority, configMap: {name: berth-authority, optional: true}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: berth-controller
  namespace: "berth"
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: controller
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: berth
      app.kubernetes.io/instance: "berth"
      app.kubernetes.io/component: controller
  template:
    metadata:
      labels:
        app.kubernetes.io/name: berth
        app.kubernetes.io/instance: "berth"
        app.kubernetes.io/component: controller
    spec:
      serviceAccountName: berth-controller
      enableServiceLinks: false
      # One user for all containers, since the socket is for its owner only.
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      priorityClassName: system-cluster-critical
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    app.kubernetes.io/name: berth
                    app.kubernetes.io/instance: "berth"
                    app.kubernetes.io/component: controller
      containers:
        - name: berth
          image: "berth:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - controller
            - --peer-service=berth/berth-node
            - --authority=berth-authority
            - --agent-account=berth-node
            - --certificate-lifetime=24h
            - --client-port=9813
            - --lost-after=5m
            - --webhook=berth-pods
            - --longest-eviction-hold=10m
            - --webhook-listen=$(POD_IP):9443
            - --guard-template=berth-guard
            - --sweeper-tls-dir=/etc/berth/sweeper
            - --sweep-interval=10m
            - --sweep-grace=1h
            - --sweep-limit=20
            - --orphans-with-data=report
            - --driver-name=berth.csi.local
            - --tls-dir=/etc/berth/tls
            - --metrics-listen=$(POD_IP):9811
            - --log-level=info
            - --log-format=text
          env:
            - {name: CSI_ENDPOINT, value: "unix:///csi/csi.sock"}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          ports:
            - {name: metrics, containerPort: 9811}
          startupProbe:
            exec: {command: [berth, probe]}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            exec: {command: [berth, probe]}
            periodSeconds: 30
            timeoutSeconds: 10
          resources:
            requests:
              cpu: 10m
              memory: 32Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: socket, mountPath: /csi}
            - {name: tls, mountPath: /etc/berth/tls, readOnly: true}
            - {name: sweeper, mountPath: /etc/berth/sweeper, readOnly: true}
        - name: provisioner
          image: "registry.k8s.io/sig-storage/csi-provisioner:v6.3.0"
          imagePullPolicy: IfNotPresent
          args:
            - --csi-address=/csi/csi.sock
            - --leader-election
            - --http-endpoint=:9808
            - --timeout=2m
            - --kube-api-qps=100
            - --kube-api-burst=200
            - --strict-topology
            - --immediate-topology=false
            - --extra-create-metadata
            - --enable-capacity
            - --capacity-ownerref-level=2
            - --capacity-threads=4
            - --retry-interval-max=30s
            - --capacity-poll-interval=10s
            - --kube-api-capacity-qps=100
            - --kube-api-capacity-burst=200
            - --worker-threads=100
          env:
            - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          livenessProbe:
            httpGet: {path: /healthz/leader-election, port: 9808}
            initialDelaySeconds: 30
            periodSeconds: 20
            timeoutSeconds: 10
          resources:
            requests:
              cpu: 5m
              memory: 24Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: socket, mountPath: /csi}
        - name: resizer
          image: "registry.k8s.io/sig-storage/csi-resizer:v2.2.1"
          imagePullPolicy: IfNotPresent
          args:
            - --csi-address=/csi/csi.sock
            - --leader-election
            - --http-endpoint=:9809
            - --timeout=2m
            - --kube-api-qps=100
            - --kube-api-burst=200
            - --handle-volume-inuse-error=false
            - --workers=100
          env:
            - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          livenessProbe:
            httpGet: {path: /healthz/leader-election, port: 9809}
            initialDelaySeconds: 30
            periodSeconds: 20
            timeoutSeconds: 10
          resources:
            requests:
              cpu: 5m
              memory: 24Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: socket, mountPath: /csi}
      volumes:
        - {name: socket, emptyDir: {}}
        - {name: tls, secret: {secretName: "berth-controller-tls", defaultMode: 288, optional: true}}
        - {name: sweeper, secret: {secretName: "berth-sweeper-tls", defaultMode: 288, optional: true}}
---
# The controllers fill in the caBundle.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: berth-pods
webhooks:
  - name: pods.berth.csi.local
    clientConfig:
      service: {name: berth-controller, namespace: "berth", path: /pods}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
    matchConditions:
      - name: has-claims
        expression: has(object.spec.volumes) && object.spec.volumes.exists(v, has(v.persistentVolumeClaim) || has(v.ephemeral))
    # Ownership is enforced at stage, so a pod that is not placed costs a move and no data.
    failurePolicy: Ignore
    reinvocationPolicy: IfNeeded
    timeoutSeconds: 5
    sideEffects: None
    admissionReviewVersions: [v1]
  - name: evictions.berth.csi.local
    clientConfig:
      service: {name: berth-controller, namespace: "berth", path: /evictions}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods/eviction]}
    # While Berth is down, no eviction waits for it.
    failurePolicy: Ignore
    timeoutSeconds: 5
    sideEffects: None
    admissionReviewVersions: [v1]
---
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: berth.csi.local
spec:
  attachRequired: false
  podInfoOnMount: false
  storageCapacity: true
  fsGroupPolicy: File
  seLinuxMount: true
  volumeLifecycleModes: [Persistent]
---
apiVersion: v1
kind: PodTemplate
metadata:
  name: berth-guard
  namespace: "berth"
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: guard
template:
  metadata:
    labels:
      app.kubernetes.io/name: berth
      app.kubernetes.io/instance: "berth"
      app.kubernetes.io/component: guard
  spec:
    automountServiceAccountToken: false
    enableServiceLinks: false
    terminationGracePeriodSeconds: 1
    securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
    # A guard names its node, so no other taint concerns it. Karpenter would ignore one that tolerated them all.
    tolerations: [{operator: Exists, effect: NoExecute}]
    priorityClassName: system-node-critical
    containers:
      - name: guard
        image: "berth:0.1.0"
        imagePullPolicy: IfNotPresent
        args: [idle]
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop: [ALL]
---
apiVersion: storage.k8s.io/v1
kind: VolumeAttributesClass
metadata:
  name: "berth-background"
driverName: berth.csi.local
parameters:
  iops: "1000"
  throughput: 50Mi
---
apiVersion: storage.k8s.io/v1
kind: VolumeAttributesClass
metadata:
  name: "berth-standard"
driverName: berth.csi.local
parameters:
  iops: "10000"
  throughput: 250Mi
---
apiVersion: storage.k8s.io/v1
kind: VolumeAttributesClass
metadata:
  name: "berth-unlimited"
driverName: berth.csi.local
parameters:
  iops: unlimited
  throughput: unlimited
