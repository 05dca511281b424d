{{- range splitList "\n" (include "berth.omissions" .) | compact }}
# {{ . }}
{{- end }}
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: {{ .Values.driverName }}
spec:
  attachRequired: false
  podInfoOnMount: false
  storageCapacity: true
  fsGroupPolicy: File
  seLinuxMount: true
  volumeLifecycleModes: [Persistent]
{{- with .Values.storageClass }}
{{- if .enabled }}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: {{ .name | quote }}
  annotations:
    storageclass.kubernetes.io/is-default-class: {{ .default | quote }}
provisioner: {{ $.Values.driverName }}
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
reclaimPolicy: {{ .reclaimPolicy }}
parameters:
  {{- include "berth.parameters" (merge (dict "csi.storage.k8s.io/fstype" .fsType) .parameters) | nindent 2 }}
{{- with .mountOptions }}
mountOptions: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}
{{- range $name, $parameters := .Values.volumeAttributesClasses }}
{{- if and (include "berth.attributesClasses" $) $parameters }}
---
apiVersion: storage.k8s.io/v1
kind: VolumeAttributesClass
metadata:
  name: {{ $name | quote }}
driverName: {{ $.Values.driverName }}
parameters:
  {{- include "berth.parameters" $parameters | nindent 2 }}
{{- end }}
{{- end }}
{{- if and (include "berth.snapshots" .) .Values.snapshots.className }}
{{- $kinds := dict "snapshot" "VolumeSnapshotClass" }}
{{- if include "berth.groups" . }}{{ $_ := set $kinds "groupsnapshot" "VolumeGroupSnapshotClass" }}{{ end }}
{{- range $group, $kind := $kinds }}
---
apiVersion: {{ $group }}.storage.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $.Values.snapshots.className | quote }}
  annotations:
    {{ $group }}.storage.kubernetes.io/is-default-class: {{ $.Values.snapshots.default | quote }}
driver: {{ $.Values.driverName }}
deletionPolicy: {{ $.Values.snapshots.deletionPolicy }}
{{- with $.Values.snapshots.parameters }}
parameters:
  {{- include "berth.parameters" . | nindent 2 }}
{{- end }}
{{- range $.Values.stores }}
---
apiVersion: {{ $group }}.storage.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ printf "%s-%s" $.Values.snapshots.className .name | quote }}
driver: {{ $.Values.driverName }}
deletionPolicy: {{ $.Values.snapshots.deletionPolicy }}
parameters: {store: {{ .name | quote }}}
{{- end }}
{{- end }}
{{- end }}
