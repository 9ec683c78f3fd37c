{{- $name := include "tensorswap.name" . -}}
{{- $labels := merge (include "tensorswap.labels" . | fromYaml) .Values.monitoring.labels -}}
{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | toJson }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels:
      {{- include "tensorswap.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      path: /metrics
      relabelings:
        # A node keeps its name and its disk from one pod to the next.
        - { action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance }
{{- end }}
{{- if .Values.monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | toJson }}
  labels: {{ toJson $labels }}
spec:
  {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  namespace: {{ .Release.Namespace | toJson }}
  labels: {{ merge (deepCopy $labels) (dict "grafana_dashboard" "1") | toJson }}
data:
  tensorswap.json: {{ .Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}
