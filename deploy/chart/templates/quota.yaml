{{- $classes := list }}
{{- range list .Values.node.priorityClassName .Values.controller.priorityClassName | uniq }}
{{- if hasPrefix "system-" (toString .) }}{{ $classes = append $classes . }}{{ end }}
{{- end }}
{{- /* The values of an earlier release have no such key. */}}
{{- if and $classes (ne (toString .Values.priorityQuota) "false") }}
# GKE admits pods of these classes outside kube-system only where a quota names them. It limits nothing.
apiVersion: v1
kind: ResourceQuota
metadata:
  {{- include "berth.metadata" (list . "priority") | nindent 2 }}
spec:
  hard: {pods: 1G}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: {{ toJson $classes }}}
{{- end }}
