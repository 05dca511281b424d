{{/* Takes the root and a component. */}}
{{- define "berth.selector" -}}
app.kubernetes.io/name: berth
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "berth.metadata" -}}
name: {{ (first .).Release.Name }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "berth.selector" . | nindent 2 }}
{{- end }}

{{- define "berth.secret" -}}
{{ get (first .).Values.tls (printf "%sSecret" (last .)) | default (printf "%s-%s-tls" (first .).Release.Name (last .)) }}
{{- end }}

{{/* Empty once the shared certificate is turned off. The values of an earlier release have no such key. */}}
{{- define "berth.shared" -}}
{{ if dig "sharedCertificate" true .Values.tls }}yes{{ end }}
{{- end }}

{{/* Takes the root, an identity and a mode. With the source `generate`, only an earlier release has left the Secret. */}}
{{- define "berth.sharedVolume" -}}
{{- $root := first . }}
{{- if include "berth.shared" $root -}}
secret: {secretName: {{ include "berth.secret" (slice . 0 2) | quote }}, defaultMode: {{ last . }}, optional: {{ or (eq $root.Values.tls.source "generate") (eq (index . 1) "sweeper") }}}
{{- else -}}
emptyDir: {}
{{- end }}
{{- end }}

{{- define "berth.agentAccount" -}}
{{ .Values.node.serviceAccountName | default (printf "%s-node" .Release.Name) }}
{{- end }}

{{/* Helm reads numbers as floats, and would print a large one as 1e+06. */}}
{{- define "berth.text" -}}
{{ if kindIs "string" . }}{{ . }}{{ else }}{{ toJson . }}{{ end }}
{{- end }}

{{- define "berth.parameters" -}}
{{- $text := dict }}
{{- range $key, $value := . }}{{ $_ := set $text $key (include "berth.text" $value) }}{{ end }}
{{- toYaml $text }}
{{- end }}

{{/* Takes an affinity and expressions. Terms are ORed, so each one gets them all. */}}
{{- define "berth.narrowed" -}}
{{- $affinity := first . | default dict }}
{{- $required := "requiredDuringSchedulingIgnoredDuringExecution" }}
{{- with $expressions := last . }}
{{- $terms := list }}
{{- range dig "nodeAffinity" $required "nodeSelectorTerms" (list dict) $affinity }}
{{- $terms = append $terms (set . "matchExpressions" (concat (.matchExpressions | default list) $expressions)) }}
{{- end }}
{{- $_ := set $affinity "nodeAffinity" (set ($affinity.nodeAffinity | default dict) $required (dict "nodeSelectorTerms" $terms)) }}
{{- end }}
{{- toJson $affinity }}
{{- end }}

{{/* Takes the root and a component's values. */}}
{{- define "berth.scheduling" -}}
{{- $spec := pick (last .) "nodeSelector" "affinity" "tolerations" "priorityClassName" }}
{{- $secrets := list }}
{{- range (first .).Values.images.pullSecrets }}{{ $secrets = append $secrets (dict "name" .) }}{{ end }}
{{- $_ := set $spec "imagePullSecrets" $secrets }}
{{- range $key, $value := $spec }}{{ if not $value }}{{ $_ := unset $spec $key }}{{ end }}{{ end }}
{{- if $spec }}{{ toYaml $spec }}{{ end }}
{{- end }}

{{- define "berth.unprivileged" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities:
  drop: [ALL]
{{- end }}

{{- define "berth.serverArgs" -}}
- --driver-name={{ .Values.driverName }}
- --tls-dir=/etc/berth/tls
- --metrics-listen=$(POD_IP):{{ .Values.metrics.port }}
- --log-level={{ .Values.logLevel }}
- --log-format={{ .Values.logFormat }}
{{- end }}

{{- define "berth.probes" -}}
startupProbe:
  exec: {command: [berth, probe]}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 150
livenessProbe:
  exec: {command: [berth, probe]}
  periodSeconds: 30
  timeoutSeconds: 10
{{- end }}

{{/* Empty unless Helm was told what the cluster serves, as it is not by a plain `helm template`. */}}
{{- define "berth.knowsApis" -}}
{{ if .Capabilities.APIVersions.Has "v1/Pod" }}yes{{ end }}
{{- end }}

{{/* Empty where there are no attributes classes. The sidecars read only v1, which came with 1.34. */}}
{{- define "berth.attributesClasses" -}}
{{ if or (semverCompare ">=1.34.0-0" .Capabilities.KubeVersion.Version) (.Capabilities.APIVersions.Has "storage.k8s.io/v1/VolumeAttributesClass") }}yes{{ end }}
{{- end }}

{{/* Empty where there are no snapshots. They are left out only if the CRDs are known to be missing. */}}
{{- define "berth.snapshots" -}}
{{- $enabled := toString .Values.snapshots.enabled }}
{{- $found := or (.Capabilities.APIVersions.Has "snapshot.storage.k8s.io/v1/VolumeSnapshotClass") (not (include "berth.knowsApis" .)) }}
{{- if or (eq $enabled "true") (and (eq $enabled "auto") $found) }}yes{{ end }}
{{- end }}

{{/* Empty where there are no group snapshots. Without their CRDs the snapshotter would take no snapshot at all, so
`auto` needs to see them. The values of an earlier release have no such key. */}}
{{- define "berth.groups" -}}
{{- $enabled := toString (dig "groups" "auto" .Values.snapshots) }}
{{- $found := .Capabilities.APIVersions.Has "groupsnapshot.storage.k8s.io/v1/VolumeGroupSnapshotClass" }}
{{- if include "berth.snapshots" . }}{{ if or (eq $enabled "true") (and (eq $enabled "auto") $found) }}yes{{ end }}
{{- else if eq $enabled "true" }}{{ fail "snapshots.groups needs snapshots: install the VolumeSnapshot CRDs, or set snapshots.enabled" }}{{ end }}
{{- end }}

{{/* The metadata sidecar's TLS Secret. Empty where it does not run. */}}
{{- define "berth.metadataSecret" -}}
{{- if dig "metadata" "enabled" false .Values.snapshots }}
{{- if not (include "berth.snapshots" .) }}{{ fail "snapshots.metadata needs snapshots: install the VolumeSnapshot CRDs, or set snapshots.enabled" }}{{ end }}
{{- .Values.snapshots.metadata.tlsSecret | default (printf "%s-snapshot-metadata-tls" .Release.Name) }}
{{- end }}
{{- end }}

{{/* Empty unless the controllers give the metadata sidecar its certificate. An earlier release's Secret goes on serving. */}}
{{- define "berth.metadataIsIssued" -}}
{{- with include "berth.metadataSecret" . }}
{{- if not (or $.Values.snapshots.metadata.tlsSecret (lookup "v1" "Secret" $.Release.Namespace .)) }}yes{{ end }}
{{- end }}
{{- end }}

{{/* What the values leave open or ask for, and this rendering lacks: a line for each. */}}
{{- define "berth.omissions" -}}
{{- if and .Values.volumeAttributesClasses (not (include "berth.attributesClasses" .)) }}
No VolumeAttributesClass is made: they need Kubernetes 1.34, and this is {{ .Capabilities.KubeVersion.Version }}.
{{- end }}
{{- if and (eq (toString .Values.snapshots.enabled) "auto") (not (include "berth.snapshots" .)) }}
Snapshots are off: the cluster lacks the VolumeSnapshot CRDs. Install them, and upgrade this release.
{{- else if and (include "berth.snapshots" .) (eq (toString (dig "groups" "auto" .Values.snapshots)) "auto") (not (include "berth.groups" .)) }}
Group snapshots are off: their CRDs were not seen. If the cluster has them, set snapshots.groups=true.
{{- end }}
{{- end }}
