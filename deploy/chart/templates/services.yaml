apiVersion: v1
kind: Service
metadata:
  # It must differ from the pods' host name, which each pod's /etc/hosts maps to that pod alone.
  name: {{ include "tensorswap.name" . }}-peers
  namespace: {{ .Release.Namespace | toJson }}
  labels:
    {{- include "tensorswap.labels" . | nindent 4 }}
spec:
  # Headless, so that the name resolves to every daemon, those that are still checking or fetching models included.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "tensorswap.selector" . | nindent 4 }}
  ports:
    - { name: peer, port: 7447 }
    - { name: lane, port: 7448 }
    - { name: http, port: 7449 }
{{- if .Values.mirror.enabled }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "tensorswap.name" . }}-mirror
  namespace: {{ .Release.Namespace | toJson }}
  labels:
    {{- include "tensorswap.labels" . | nindent 4 }}
spec:
  # The mirror has no login, so it gets no node port and no load balancer. A pod reaches only its own node's daemon.
  type: ClusterIP
  internalTrafficPolicy: Local
  # A node has no other mirror, and this one serves every model while it waits for those in `hold`.
  publishNotReadyAddresses: true
  selector:
    {{- include "tensorswap.selector" . | nindent 4 }}
  ports:
    - { name: mirror, port: 7450 }
{{- end }}
