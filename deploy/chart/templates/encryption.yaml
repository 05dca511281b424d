{{- /* The values of an earlier release have no such keys. */}}
{{- $values := .Values.encryption | default dict }}
{{- if $values.enabled }}
{{- $name := $values.secretName | default "berth-passphrase" }}
{{- $namespace := $values.secretNamespace | default .Release.Namespace }}
{{- $parameters := dict "encryption" "luks2" "csi.storage.k8s.io/fstype" .Values.storageClass.fsType }}
{{- range list "provisioner" "node-stage" "node-expand" }}
{{- $_ := set $parameters (printf "csi.storage.k8s.io/%s-secret-name" .) $name }}
{{- $_ := set $parameters (printf "csi.storage.k8s.io/%s-secret-namespace" .) $namespace }}
{{- end }}
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: {{ $values.className | default "berth-encrypted" | quote }}
provisioner: {{ .Values.driverName }}
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
reclaimPolicy: {{ .Values.storageClass.reclaimPolicy }}
parameters:
  {{- include "berth.parameters" (merge $parameters .Values.storageClass.parameters) | nindent 2 }}
{{- with .Values.storageClass.mountOptions }}
mountOptions: {{ toJson . }}
{{- end }}
{{- /* The provisioner may read as few Secrets as the class allows. Kubelet has its own right. */}}
{{- $kind := ternary "ClusterRole" "Role" (contains "${" $namespace) }}
{{- $metadata := dict "name" (printf "%s-passphrases" .Release.Name) }}
{{- if eq $kind "Role" }}{{ $_ := set $metadata "namespace" $namespace }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{ toJson $metadata }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get]
    {{- if not (contains "${" $name) }}
    resourceNames: [{{ quote $name }}]
    {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{ toJson $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $metadata.name }}}
subjects:
  - {kind: ServiceAccount, name: {{ .Release.Name }}-controller, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
