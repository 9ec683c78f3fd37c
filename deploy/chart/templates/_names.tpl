{{/* The start of every object's name. It leaves room for the longest ending within 63 characters. */}}
{{- define "tensorswap.name" -}}
{{- $name := ternary .Release.Name (printf "%s-tensorswap" .Release.Name) (contains "tensorswap" .Release.Name) -}}
{{- $name | trunc 53 | trimSuffix "-" -}}
{{- end }}

{{- define "tensorswap.selector" -}}
app.kubernetes.io/name: tensorswap
app.kubernetes.io/instance: {{ .Release.Name | toJson }}
{{- end }}

{{- define "tensorswap.labels" -}}
{{ include "tensorswap.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | toJson }}
app.kubernetes.io/managed-by: {{ .Release.Service | toJson }}
{{- end }}

{{- define "tensorswap.image" -}}
{{- $missing := "set image.repository to where you pushed the image that deploy/Dockerfile builds" -}}
{{- printf "%s:%s" (required $missing .Values.image.repository) (.Values.image.tag | default .Chart.AppVersion) | toJson -}}
{{- end }}

{{/* Takes a flag and its value, and keeps the value text: the kubelet would expand $(NAME) in it, and reads $$ as $. */}}
{{- define "tensorswap.argument" -}}
{{- printf "--%s=%s" (first .) (last . | replace "$" "$$") | toJson -}}
{{- end }}
