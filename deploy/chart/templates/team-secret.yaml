{{- if not .Values.team.existingSecret -}}
{{- $name := printf "%s-team" (include "tensorswap.name" .) -}}
{{- $earlier := lookup "v1" "Secret" .Release.Namespace $name -}}
{{- $fresh := printf "tskey1%x\n" (randBytes 32 | b64dec) | b64enc -}}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | toJson }}
  labels:
    {{- include "tensorswap.labels" . | nindent 4 }}
  annotations:
    # The homes on the nodes outlast the release, and so must the key of their team.
    helm.sh/resource-policy: keep
# `helm template` cannot see the earlier key. Applying its new one must fail, or it would split the team in two.
immutable: true
data:
  team.key: {{ dig "data" "team.key" $fresh $earlier | toJson }}
{{- end }}
