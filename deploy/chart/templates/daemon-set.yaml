{{- $name := include "tensorswap.name" . -}}
{{- $annotations := deepCopy (.Values.podAnnotations | default dict) -}}
{{- if not .Values.monitoring.podMonitor -}}
{{- $annotations = merge $annotations (dict "prometheus.io/scrape" "true" "prometheus.io/port" "7449") -}}
{{- end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | toJson }}
  labels:
    {{- include "tensorswap.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "tensorswap.selector" . | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    # A home has one daemon, so the old pod must end before the new one starts.
    rollingUpdate: { maxSurge: 0, maxUnavailable: {{ .Values.maxUnavailable | toJson }} }
  template:
    metadata:
      labels: {{ merge (include "tensorswap.labels" . | fromYaml) (.Values.podLabels | default dict) | toJson }}
      annotations: {{ $annotations | toJson }}
    spec:
      # A fixed name lets a new pod find the daemon's folder on any kind of volume.
      hostname: tensorswap
      automountServiceAccountToken: false
      # The variables of Services such as tensorswap-lane would be read as the daemon's flags.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      {{- range $field := list "tolerations" "nodeSelector" "affinity" "priorityClassName" "serviceAccountName" }}
      {{- with get $.Values $field }}
      {{ $field }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ toJson . }}
        {{- end }}
      {{- end }}
      securityContext:
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        # The kubelet makes host folders for root.
        - name: own-folders
          image: {{ include "tensorswap.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: ["chown", "1000:1000", "/var/lib/tensorswap", "/srv/tensorswap"]
          workingDir: /
          resources: {{ .Values.resources | default dict | toJson }}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL], add: [CHOWN] }
          volumeMounts:
            - { name: home, mountPath: /var/lib/tensorswap }
            - { name: models, mountPath: /srv/tensorswap }
      containers:
        - name: daemon
          image: {{ include "tensorswap.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - daemon
            - --http=0.0.0.0:7449
            {{- if .Values.mirror.enabled }}
            - --hub=0.0.0.0:7450
            - --hub-open
            {{- if .Values.mirror.pull }}
            - --hub-pull
            {{- end }}
            {{- end }}
            {{- range .Values.hubPrivate }}
            - {{ include "tensorswap.argument" (list "hub-private" .) }}
            {{- end }}
            {{- with .Values.maxDisk }}
            - {{ include "tensorswap.argument" (list "max-disk" .) }}
            {{- end }}
            {{- range .Values.hold }}
            - {{ include "tensorswap.argument" (list "hold" .) }}
            {{- end }}
            {{- if .Values.ownHubCache }}
            - --own-hub-cache
            {{- end }}
            {{- if .Values.team.adds }}
            - --team-adds
            {{- end }}
          env:
            # These two are variables so that commands under `kubectl exec` are members of the team too.
            - { name: TENSORSWAP_SECRET_FILE, value: /etc/tensorswap/team.key }
            - { name: TENSORSWAP_PEER, value: "{{ $name }}-peers:7447" }
            - name: TENSORSWAP_NODE_NAME
              valueFrom: { fieldRef: { fieldPath: spec.nodeName } }
            {{- if .Values.hubTokenSecret }}
            - { name: HF_TOKEN_PATH, value: /etc/huggingface/token }
            {{- end }}
            {{- if .Values.ownHubCache }}
            - { name: HF_HUB_CACHE, value: /srv/tensorswap/hub }
            {{- end }}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - { name: peer, containerPort: 7447 }
            - { name: lane, containerPort: 7448 }
            - { name: http, containerPort: 7449 }
            {{- if .Values.mirror.enabled }}
            - { name: mirror, containerPort: 7450 }
            {{- end }}
          # Only readiness waits for models, so that no probe kills a daemon in a long download.
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            failureThreshold: 30
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            timeoutSeconds: 5
          resources: {{ .Values.resources | default dict | toJson }}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: home, mountPath: /var/lib/tensorswap }
            - { name: models, mountPath: /srv/tensorswap }
            - { name: run, mountPath: /run/tensorswap }
            - { name: team, mountPath: /etc/tensorswap, readOnly: true }
            {{- if .Values.hubTokenSecret }}
            - { name: hub-token, mountPath: /etc/huggingface, readOnly: true }
            {{- end }}
            {{- range .Values.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: home
          hostPath: { path: {{ .Values.hostPaths.home | toJson }}, type: DirectoryOrCreate }
        - name: models
          hostPath: { path: {{ .Values.hostPaths.models | toJson }}, type: DirectoryOrCreate }
        - name: run
          emptyDir: {}
        # 288 is 0440. With the items named, a pod whose Secret lacks one does not start, and its events say why.
        - name: team
          secret:
            secretName: {{ .Values.team.existingSecret | default (printf "%s-team" $name) | toJson }}
            defaultMode: 288
            items: [{ key: team.key, path: team.key }]
        {{- with .Values.hubTokenSecret }}
        - name: hub-token
          secret:
            secretName: {{ toJson . }}
            defaultMode: 288
            items: [{ key: token, path: token }]
        {{- end }}
        {{- range .Values.volumes }}
        - {{ toJson . }}
        {{- end }}
