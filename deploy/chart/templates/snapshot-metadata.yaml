{{- with $secret := include "berth.metadataSecret" . }}
{{- $values := $.Values.snapshots.metadata }}
{{- $host := printf "%s-snapshot-metadata.%s.svc" $.Release.Name $.Release.Namespace }}
{{- $authority := $values.caCert | b64enc }}
{{- if ne (empty $values.tlsSecret) (empty $values.caCert) }}{{ fail "snapshots.metadata takes tlsSecret and caCert together, or neither" }}{{ end }}
{{- $isIssued := include "berth.metadataIsIssued" $ }}
{{- if not (or $values.tlsSecret $isIssued) }}
{{- $data := (lookup "v1" "Secret" $.Release.Namespace $secret).data }}
{{- $authority = get $data "tls.crt" }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $secret | quote }}
  namespace: {{ $.Release.Namespace | quote }}
type: kubernetes.io/tls
data:
  {{- toYaml $data | nindent 2 }}
---
{{- end }}
apiVersion: v1
kind: Service
metadata:
  {{- include "berth.metadata" (list $ "snapshot-metadata") | nindent 2 }}
spec:
  selector:
    {{- include "berth.selector" (list $ "controller") | nindent 4 }}
  ports:
    - {name: grpc, port: 6443, targetPort: 50051}
{{- if not $isIssued }}
---
apiVersion: cbt.storage.k8s.io/v1beta1
kind: SnapshotMetadataService
metadata:
  name: {{ $.Values.driverName }}
spec:
  address: {{ $host }}:6443
  audience: {{ $host }}
  caCert: {{ $authority }}
{{- end }}
{{- end }}
