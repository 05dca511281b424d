{{- if .Values.networkPolicy.enabled }}
# An agent hears the controller and other agents, and calls only other agents, for transfers.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "berth.metadata" (list . "node") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "berth.selector" (list . "node") | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports:
        - {port: {{ .Values.node.port }}, protocol: TCP}
      from:
        - podSelector:
            matchLabels:
              {{- include "berth.selector" (list . "controller") | nindent 14 }}
        - podSelector:
            matchLabels:
              {{- include "berth.selector" (list . "node") | nindent 14 }}
    - ports:
        - {port: {{ .Values.metrics.port }}, protocol: TCP}
      from: {{ toJson .Values.metrics.from }}
  egress:
    - ports:
        - {port: {{ .Values.node.port }}, protocol: TCP}
      to:
        - podSelector:
            matchLabels:
              {{- include "berth.selector" (list . "node") | nindent 14 }}
    {{- $s3 := false }}
    {{- range .Values.stores }}{{ if .url }}{{ $s3 = true }}{{ end }}{{ end }}
    {{- if $s3 }}
    # And its stores.
    {{- range .Values.networkPolicy.storeEgress | default (list dict) }}
    - {{ toJson . }}
    {{- end }}
    {{- end }}
---
# No selector names the API server, so the controller's egress and its webhook stay open.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "berth.metadata" (list . "controller") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "berth.selector" (list . "controller") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {port: {{ .Values.metrics.port }}, protocol: TCP}
      from: {{ toJson .Values.metrics.from }}
    {{- if .Values.failover.webhook }}
    - ports:
        - {port: 9443, protocol: TCP}
    {{- end }}
    {{- if include "berth.metadataSecret" . }}
    - ports:
        - {port: 50051, protocol: TCP}
    {{- end }}
{{- end }}
