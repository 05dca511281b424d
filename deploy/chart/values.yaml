# The provisioner of StorageClasses. Volumes are bound to it, so never change it after the install.
driverName: berth.csi.local

images:
  # Built from the Dockerfile and pushed to your registry.
  berth: berth:0.1.0
  provisioner: registry.k8s.io/sig-storage/csi-provisioner:v6.3.0
  resizer: registry.k8s.io/sig-storage/csi-resizer:v2.2.1
  snapshotter: registry.k8s.io/sig-storage/csi-snapshotter:v8.6.0
  snapshotMetadata: registry.k8s.io/sig-storage/csi-snapshot-metadata:v1.1.0
  registrar: registry.k8s.io/sig-storage/csi-node-driver-registrar:v2.17.0
  pullPolicy: IfNotPresent
  pullSecrets: []

logLevel: info
logFormat: text

# A pool has a `name`, and either a directory's `path` or a volume group in `lvm`. docs/pools.md and
# docs/lvm.md have the other keys. No disk is claimed unless a pool's `disks` match it.
pools:
  - name: default
    path: /var/lib/berth/pools/default

# Nodes with other pools than those above. A node belongs to the first group whose label it has.
nodeGroups: []
#  - name: nvme
#    label: node.kubernetes.io/instance-type
#    values: [i4i.large, i4i.xlarge]
#    pools:
#      - {name: default, lvm: berth, disks: [{model: "*Instance Storage*"}]}

# Where backups go. Each gets a VolumeSnapshotClass, such as berth-offsite. docs/backups.md has the steps.
stores: []
#  - name: offsite
#    url: s3://example-backups/prod   # or dir: a share that is mounted at this path on every node
#    endpoint: https://s3.example.com # for a server other than Amazon's
#    region: eu-west-1
#    secret: offsite                  # with the keys `credentials` (AWS's file format), `passphrase` and `ca.crt`
#    credentials: instance            # the role of the machine, or of node.serviceAccountName, in place of the first
#    encrypted: true                  # false needs no passphrase
#    privateCa: false                 # true needs ca.crt

node:
  # kubelet's --root-dir, as it is written. docs/kubernetes.md has it for k0s and MicroK8s.
  kubeletDir: /var/lib/kubelet
  # The kernel's modules, for lvm pools and encryption. Empty mounts none, for nodes that load them by themselves.
  modulesDir: /lib/modules
  # Where a node remembers its pools. Keep it off the disks of pools that are mounted separately.
  stateDir: /var/lib/berth
  # Empty finds kubelet's.
  workloadCgroup: ""
  port: 7443
  # The most bytes per second that a node sends to others, and that it receives, such as 200Mi. Empty is no cap.
  transferBandwidth: ""
  # The longest that a snapshot or clone may keep a filesystem frozen.
  longestFreeze: 30s
  # In a pool with no reflinks, maps each loop device through device-mapper, for snapshots with a short pause.
  linearMapping: true
  # When a half-made copy that nobody asks for is removed.
  abandonAfter: 1h
  # How long the trash keeps the old copy of a volume that has moved, and an orphan.
  keepOldCopiesFor: 168h
  # One of yours that has a cloud role, for stores with `credentials: instance`. It needs no rights in Kubernetes.
  # Any pod that runs as it can get its node's certificate, so give it to nothing else.
  serviceAccountName: ""
  nodeSelector: {}
  affinity: {}
  # For the agents. Drain guards have their own, so that autoscalers wait for them.
  tolerations:
    - operator: Exists
  priorityClassName: system-node-critical
  # No memory limit: mkfs and e2fsck run in this container, and need more as volumes grow.
  resources:
    requests: {cpu: 10m, memory: 32Mi}

controller:
  replicas: 2
  nodeSelector: {}
  # Empty spreads the replicas over nodes.
  affinity: {}
  tolerations: []
  priorityClassName: system-cluster-critical
  resources:
    requests: {cpu: 10m, memory: 32Mi}

# A ResourceQuota for the system priority classes above, without which GKE starts none of the pods.
priorityQuota: true

# For volumes whose class has failover=durability or availability. docs/failover.md explains them.
failover:
  # How long a node must be out of reach, and its Node deleted or out of service, to count as lost.
  lostAfter: 5m
  # Places pods near their volumes, and holds a drain's evictions while those are copied. Without it, data moves to
  # wherever the scheduler puts a pod, and the pod waits for all of it.
  webhook: true
  # The longest that an eviction waits for the copying. With 0s it waits only while no node has room.
  longestEvictionHold: 10m
  # Makes a drain wait until the data has left the node.
  drainGuard: true
  # Refuses long-lived claims on availability classes, unless the claim or its class accepts the risk.
  requireAcknowledgement: false

sweeper:
  # 0s turns sweeps off.
  interval: 10m
  # Nothing younger is an orphan.
  grace: 1h
  # A sweep that finds more than this percentage of all volumes orphaned, and more than one, does nothing.
  limit: 20
  # report or trash. An orphan that never held data is erased.
  orphansWithData: report
  # Reclaims no orphan at all.
  reportOnly: false

metrics:
  port: 9811
  # Who may reach that port, as in a NetworkPolicy. Empty is everyone.
  from: []
  # A PodMonitor and a PrometheusRule, for the Prometheus Operator.
  monitor: false
  alerts: false
  # A ConfigMap that Grafana's sidecar finds.
  dashboard: false
  # Added to all three.
  labels: {}

sidecars:
  kubeApiQps: 100
  kubeApiBurst: 200
  workers: 100
  # Above the 100 s that Berth gives mkfs.
  timeout: 2m
  # The longest pause between retries, and so between the end of a long copy and its claim being bound.
  longestRetryInterval: 30s
  # Capacity is answered from memory, and written to the API only when it has changed.
  capacityPollInterval: 10s
  resources:
    requests: {cpu: 5m, memory: 24Mi}

tls:
  # The controllers keep an authority in the Secret RELEASE-authority, and give each agent a certificate of its own.
  certificateLifetime: 24h
  # The values below are about the one certificate that all nodes share, which is used beside those.
  # A new install has none. After an upgrade from a release that had, set this to false to end its use.
  sharedCertificate: true
  # generate: keeps the Secrets that an earlier release made, and makes none. certManager: issued by cert-manager.
  # existing: taken from the Secrets below, each with ca.crt, tls.crt and tls.key. Without the sweeper's, it only reports.
  source: generate
  # Empty makes an authority for Berth alone. Anyone who can use another issuer can pose as the controller.
  issuerRef: {}
  # Empty is RELEASE-controller-tls, RELEASE-node-tls and RELEASE-sweeper-tls.
  controllerSecret: ""
  nodeSecret: ""
  sweeperSecret: ""

networkPolicy:
  enabled: true
  # Egress rules by which agents reach S3 stores, DNS included. Empty lets them reach everything, if there is such a store.
  storeEgress: []

storageClass:
  enabled: true
  name: berth
  default: false
  fsType: ext4
  reclaimPolicy: Delete
  parameters: {}
  mountOptions: []

# Makes a second StorageClass, with the settings above and encryption=luks2. docs/encryption.md has the steps.
encryption:
  enabled: false
  className: berth-encrypted
  # The Secret with the key `passphrase`. For one Secret for each claim, give ${pvc.name}-passphrase and ${pvc.namespace}.
  # The provisioner may then read every Secret, and otherwise only this one.
  secretName: berth-passphrase
  # Empty is the release's.
  secretNamespace: ""

snapshots:
  # auto: unless the cluster is known to lack the VolumeSnapshot CRDs, which come with the snapshot controller.
  # `helm template` does not know, so set this to false there if it does.
  enabled: auto
  # Empty makes no VolumeSnapshotClass.
  className: berth
  default: false
  deletionPolicy: Delete
  # {provisioning: thin} books a snapshot's data, and not its volume's size.
  parameters: {}
  # Snapshots of several claims at one moment. Their class has the same name and settings.
  # auto: if the cluster has the VolumeGroupSnapshot CRDs at v1.
  groups: auto
  # Runs the sidecar through which backup tools list changed blocks. It needs the SnapshotMetadataService CRD.
  metadata:
    enabled: false
    # A TLS Secret for the host RELEASE-snapshot-metadata.NAMESPACE.svc, and its authority in PEM.
    # Empty has the controllers' authority sign one, or keeps the Secret that an earlier release made.
    tlsSecret: ""
    caCert: ""

# They need Kubernetes 1.34.
# A class change leaves the keys that it does not name as they are, so each of these names the same ones.
volumeAttributesClasses:
  berth-unlimited: {iops: unlimited, throughput: unlimited}
  berth-standard: {iops: "10000", throughput: 250Mi}
  berth-background: {iops: "1000", throughput: 50Mi}
