# One daemon on every node. docs/guides/operating.md says how to make the image and the Secret.
apiVersion: v1
kind: Service
metadata:
  # It must differ from the pods' host name, which each pod's /etc/hosts maps to that pod alone.
  name: tensorswap-peers
  labels:
    app.kubernetes.io/name: tensorswap
spec:
  # Headless, so that the name resolves to every daemon, those that are still checking their models included.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: tensorswap
  ports:
    - { name: peer, port: 7447 }
    - { name: lane, port: 7448 }
    - { name: http, port: 7449 }
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: tensorswap
  labels:
    app.kubernetes.io/name: tensorswap
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: tensorswap
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tensorswap
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "7449"
    spec:
      # A fixed name lets a new pod find the daemon's folder on any kind of volume.
      hostname: tensorswap
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
        - { key: amd.com/gpu, operator: Exists, effect: NoSchedule }
      securityContext:
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        # The kubelet makes host folders for root.
        - name: own-folders
          image: tensorswap:0.1.0
          command: ["chown", "1000:1000", "/var/lib/tensorswap", "/srv/tensorswap"]
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL], add: [CHOWN] }
          volumeMounts:
            - { name: home, mountPath: /var/lib/tensorswap }
            - { name: models, mountPath: /srv/tensorswap }
          workingDir: /
      containers:
        - name: daemon
          image: tensorswap:0.1.0
          args:
            [
              "daemon",
              "--secret-file",
              "/etc/tensorswap/team.key",
              "--peer",
              "tensorswap-peers:7447",
              "--http",
              "0.0.0.0:7449",
            ]
          ports:
            - { name: peer, containerPort: 7447 }
            - { name: lane, containerPort: 7448 }
            - { name: http, containerPort: 7449 }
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
          resources:
            requests: { cpu: 500m, memory: 512Mi }
            limits: { memory: 2Gi }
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
      volumes:
        - name: home
          hostPath: { path: /var/lib/tensorswap, type: DirectoryOrCreate }
        - name: models
          hostPath: { path: /srv/tensorswap, type: DirectoryOrCreate }
        - name: run
          emptyDir: {}
        - name: team
          # 288 is 0440.
          secret: { secretName: tensorswap-team, defaultMode: 288 }
