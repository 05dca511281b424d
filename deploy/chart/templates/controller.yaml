{{- define "berth.sidecar" -}}
{{- $root := first . }}
{{- $port := index . 1 }}
imagePullPolicy: {{ $root.Values.images.pullPolicy }}
args:
  - --csi-address=/csi/csi.sock
  - --leader-election
  - --http-endpoint=:{{ $port }}
  - --timeout={{ $root.Values.sidecars.timeout }}
  - --kube-api-qps={{ $root.Values.sidecars.kubeApiQps }}
  - --kube-api-burst={{ $root.Values.sidecars.kubeApiBurst }}
  {{- toYaml (last .) | nindent 2 }}
env:
  - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
  - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
livenessProbe:
  httpGet: {path: /healthz/leader-election, port: {{ $port }}}
  initialDelaySeconds: 30
  periodSeconds: 20
  timeoutSeconds: 10
resources:
  {{- toYaml $root.Values.sidecars.resources | nindent 2 }}
securityContext:
  {{- include "berth.unprivileged" . | nindent 2 }}
volumeMounts:
  - {name: socket, mountPath: /csi}
{{- end }}
{{- $self := list . "controller" }}
{{- $sidecars := .Values.sidecars }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "berth.metadata" $self | nindent 2 }}
spec:
  replicas: {{ .Values.controller.replicas }}
  selector:
    matchLabels:
      {{- include "berth.selector" $self | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "berth.selector" $self | nindent 8 }}
    spec:
      serviceAccountName: {{ .Release.Name }}-controller
      enableServiceLinks: false
      # One user for all containers, since the socket is for its owner only.
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      {{- include "berth.scheduling" (list . .Values.controller) | nindent 6 }}
      {{- if not .Values.controller.affinity }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- include "berth.selector" $self | nindent 20 }}
      {{- end }}
      containers:
        - name: berth
          image: {{ .Values.images.berth | quote }}
          imagePullPolicy: {{ .Values.images.pullPolicy }}
          args:
            - controller
            - --peer-service={{ .Release.Namespace }}/{{ .Release.Name }}-node
            - --authority={{ .Release.Name }}-authority
            - --agent-account={{ include "berth.agentAccount" . }}
            - --certificate-lifetime={{ .Values.tls.certificateLifetime | default "24h" }}
            {{- if include "berth.metadataIsIssued" . }}
            - --metadata-service={{ .Release.Name }}-snapshot-metadata.{{ .Release.Namespace }}.svc:6443
            - --metadata-tls-dir=/etc/metadata
            {{- end }}
            - --client-port=9813
            - --lost-after={{ .Values.failover.lostAfter }}
            {{- if .Values.failover.webhook }}
            - --webhook={{ .Release.Name }}-pods
            - --longest-eviction-hold={{ .Values.failover.longestEvictionHold | default "10m" }}
            - --webhook-listen=$(POD_IP):9443
            {{- end }}
            {{- if .Values.failover.drainGuard }}
            - --guard-template={{ .Release.Name }}-guard
            {{- end }}
            {{- if not .Values.sweeper.reportOnly }}
            - --sweeper-tls-dir=/etc/berth/sweeper
            {{- end }}
            - --sweep-interval={{ .Values.sweeper.interval }}
            - --sweep-grace={{ .Values.sweeper.grace }}
            - --sweep-limit={{ .Values.sweeper.limit }}
            - --orphans-with-data={{ .Values.sweeper.orphansWithData }}
            {{- include "berth.serverArgs" . | nindent 12 }}
          env:
            - {name: CSI_ENDPOINT, value: "unix:///csi/csi.sock"}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          ports:
            - {name: metrics, containerPort: {{ .Values.metrics.port }}}
          {{- include "berth.probes" . | nindent 10 }}
          resources:
            {{- toYaml .Values.controller.resources | nindent 12 }}
          securityContext:
            {{- include "berth.unprivileged" . | nindent 12 }}
          volumeMounts:
            - {name: socket, mountPath: /csi}
            - {name: tls, mountPath: /etc/berth/tls, readOnly: true}
            - {name: sweeper, mountPath: /etc/berth/sweeper, readOnly: true}
            {{- if include "berth.metadataIsIssued" . }}
            - {name: metadata, mountPath: /etc/metadata}
            {{- end }}
        - name: provisioner
          image: {{ .Values.images.provisioner | quote }}
          {{- include "berth.sidecar" (list . 9808 (list
            "--strict-topology"
            "--immediate-topology=false"
            "--extra-create-metadata"
            "--enable-capacity"
            "--capacity-ownerref-level=2"
            "--capacity-threads=4"
            (printf "--retry-interval-max=%s" $sidecars.longestRetryInterval)
            (printf "--capacity-poll-interval=%s" $sidecars.capacityPollInterval)
            (printf "--kube-api-capacity-qps=%v" $sidecars.kubeApiQps)
            (printf "--kube-api-capacity-burst=%v" $sidecars.kubeApiBurst)
            (printf "--worker-threads=%v" $sidecars.workers)
          )) | trim | nindent 10 }}
        - name: resizer
          image: {{ .Values.images.resizer | quote }}
          {{- include "berth.sidecar" (list . 9809 (list
            "--handle-volume-inuse-error=false"
            (printf "--workers=%v" $sidecars.workers)
          )) | trim | nindent 10 }}
        {{- if include "berth.snapshots" . }}
        - name: snapshotter
          image: {{ .Values.images.snapshotter | quote }}
          {{- /* A snapshot that is deleted just as it is cut can be overlooked until the next resync. */}}
          {{- $flags := list "--extra-create-metadata" "--resync-period=1m" }}
          {{- if include "berth.groups" . }}{{ $flags = append $flags "--feature-gates=CSIVolumeGroupSnapshot=true" }}{{ end }}
          {{- include "berth.sidecar" (list . 9810 $flags) | trim | nindent 10 }}
        {{- end }}
        {{- if include "berth.metadataSecret" . }}
        - name: snapshot-metadata
          image: {{ .Values.images.snapshotMetadata | quote }}
          imagePullPolicy: {{ .Values.images.pullPolicy }}
          args:
            - --csi-address=/csi/csi.sock
            - --port=50051
            - --http-endpoint=:9812
            - --tls-cert=/etc/metadata/tls.crt
            - --tls-key=/etc/metadata/tls.key
          readinessProbe:
            httpGet: {path: /health, port: 9812}
          resources:
            {{- toYaml $sidecars.resources | nindent 12 }}
          securityContext:
            {{- include "berth.unprivileged" . | nindent 12 }}
          volumeMounts:
            - {name: socket, mountPath: /csi}
            - {name: metadata, mountPath: /etc/metadata, readOnly: true}
        {{- end }}
      volumes:
        - {name: socket, emptyDir: {}}
        - {name: tls, {{ include "berth.sharedVolume" (list . "controller" 288) }}}
        - {name: sweeper, {{ include "berth.sharedVolume" (list . "sweeper" 288) }}}
        {{- if include "berth.metadataIsIssued" . }}
        - {name: metadata, emptyDir: {medium: Memory}}
        {{- else if include "berth.metadataSecret" . }}
        - {name: metadata, secret: {secretName: {{ include "berth.metadataSecret" . | quote }}, defaultMode: 288}}
        {{- end }}
{{- if gt (int .Values.controller.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "berth.metadata" $self | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "berth.selector" $self | nindent 6 }}
{{- end }}
