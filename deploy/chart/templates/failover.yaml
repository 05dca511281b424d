{{- if .Values.failover.webhook }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "berth.metadata" (list . "controller") | nindent 2 }}
spec:
  selector:
    {{- include "berth.selector" (list . "controller") | nindent 4 }}
  ports:
    - {name: webhook, port: 443, targetPort: 9443}
---
# The controllers fill in the caBundle.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: {{ .Release.Name }}-pods
webhooks:
  - name: pods.berth.csi.local
    clientConfig:
      service: {name: {{ .Release.Name }}-controller, namespace: {{ .Release.Namespace | quote }}, path: /pods}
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
      service: {name: {{ .Release.Name }}-controller, namespace: {{ .Release.Namespace | quote }}, path: /evictions}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods/eviction]}
    # While Berth is down, no eviction waits for it.
    failurePolicy: Ignore
    timeoutSeconds: 5
    sideEffects: None
    admissionReviewVersions: [v1]
{{- end }}
{{- if .Values.failover.drainGuard }}
---
apiVersion: v1
kind: PodTemplate
metadata:
  {{- include "berth.metadata" (list . "guard") | nindent 2 }}
template:
  metadata:
    labels:
      {{- include "berth.selector" (list . "guard") | nindent 6 }}
  spec:
    automountServiceAccountToken: false
    enableServiceLinks: false
    terminationGracePeriodSeconds: 1
    securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
    # A guard names its node, so no other taint concerns it. Karpenter would ignore one that tolerated them all.
    tolerations: [{operator: Exists, effect: NoExecute}]
    {{- include "berth.scheduling" (list . (pick .Values.node "priorityClassName")) | nindent 4 }}
    containers:
      - name: guard
        image: {{ .Values.images.berth | quote }}
        imagePullPolicy: {{ .Values.images.pullPolicy }}
        args: [idle]
        securityContext:
          {{- include "berth.unprivileged" . | nindent 10 }}
{{- end }}
{{- if .Values.failover.requireAcknowledgement }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ .Release.Name }}-data-loss
spec:
  # Each claim is checked against every class, of which one is its own.
  paramKind: {apiVersion: storage.k8s.io/v1, kind: StorageClass}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [persistentvolumeclaims]}
  validations:
    - expression: >-
        object.spec.?storageClassName.orValue('') != params.metadata.name
        || params.provisioner != '{{ .Values.driverName }}'
        || params.?parameters.?failover.orValue('').trim().lowerAscii() != 'availability'
        || object.metadata.?ownerReferences.orValue([]).exists(owner, owner.kind == 'Pod')
        || object.metadata.?annotations[?'berth.csi.local/accept-data-loss'].orValue('') == 'true'
        || params.metadata.?annotations[?'berth.csi.local/accept-data-loss'].orValue('') == 'true'
      message: >-
        This class has failover=availability, so the volume comes back empty if its node is lost.
        To accept that, set the annotation berth.csi.local/accept-data-loss: "true" on the claim or on its StorageClass.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ .Release.Name }}-data-loss
spec:
  policyName: {{ .Release.Name }}-data-loss
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
  validationActions: [Deny]
{{- end }}
