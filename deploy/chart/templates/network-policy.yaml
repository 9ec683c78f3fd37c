{{- if .Values.networkPolicy.enabled -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "tensorswap.name" . }}
  namespace: {{ .Release.Namespace | toJson }}
  labels:
    {{- include "tensorswap.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "tensorswap.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # A peer must prove that it has the team's key or a ticket.
    - ports: [{ port: 7447 }, { port: 7448 }]
    # A rule with an empty `from` would admit everyone, so it is left out.
    {{- with .Values.networkPolicy.metricsFrom }}
    - ports: [{ port: 7449 }]
      from: {{ toJson . }}
    {{- end }}
    {{- with and .Values.mirror.enabled .Values.networkPolicy.mirrorFrom }}
    - ports: [{ port: 7450 }]
      from: {{ toJson . }}
    {{- end }}
{{- end }}
