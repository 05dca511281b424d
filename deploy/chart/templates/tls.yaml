{{- $identities := list "controller" "node" "sweeper" }}
{{- if not (include "berth.shared" .) }}
{{- else if eq .Values.tls.source "generate" }}
{{- /* Helm would delete those of an earlier release if they were left out. */}}
{{- range $identity := $identities }}
{{- $name := include "berth.secret" (list $ $identity) }}
{{- with (lookup "v1" "Secret" $.Release.Namespace $name).data }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ quote $name }}
  namespace: {{ $.Release.Namespace | quote }}
type: kubernetes.io/tls
data:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
{{- else if eq .Values.tls.source "certManager" }}
{{- $issuer := .Values.tls.issuerRef | default (dict "name" (printf "%s-ca" .Release.Name)) }}
{{- if not .Values.tls.issuerRef }}
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "berth.metadata" (list . "self-signed") | nindent 2 }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "berth.metadata" (list . "ca") | nindent 2 }}
spec:
  isCA: true
  commonName: Berth CA
  duration: 87600h
  secretName: {{ .Release.Name }}-ca
  # With one key for life, certificates from before and after a renewal trust each other.
  privateKey: {algorithm: ECDSA, rotationPolicy: Never}
  issuerRef: {name: {{ .Release.Name }}-self-signed}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "berth.metadata" (list . "ca") | nindent 2 }}
spec:
  ca: {secretName: {{ .Release.Name }}-ca}
{{- end }}
{{- range $identities }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "berth.metadata" (list $ .) | nindent 2 }}
spec:
  commonName: {{ . }}.berth.csi.local
  dnsNames: [{{ . }}.berth.csi.local]
  usages: [digital signature, server auth, client auth]
  privateKey: {algorithm: ECDSA}
  secretName: {{ include "berth.secret" (list $ .) | quote }}
  issuerRef: {{ toJson $issuer }}
{{- end }}
{{- end }}
