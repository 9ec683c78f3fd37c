# docs/guides/fleet.md goes from an empty cluster to a running engine.

image:
  # Build deploy/Dockerfile, and push it to a registry of your own. No image is published.
  repository: ""
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # The names of Secrets.
  pullSecrets: []

team:
  # A Secret whose entry team.key is a file from `tensorswap keygen`. With none, the chart makes one and keeps it.
  # Name one if the chart is applied through `helm template`, which cannot see an earlier key.
  existingSecret: ""
  # --team-adds: obey `add --team` and `rm --team`.
  adds: false

mirror:
  # --hub: serve each node's pods at http://<name>-mirror.<namespace>:7450.
  enabled: true
  # --hub-pull: fetch from the Hub what the team lacks.
  pull: true

# A Secret whose entry `token` is a Hub token. Pulls and team orders use it only for what hubPrivate names.
hubTokenSecret: ""
# --hub-private: globs of gated or private repos, and s3:// prefixes. Whoever reaches the mirror can read those repos.
hubPrivate: []

# --max-disk: the cap on each node, or "" for none. The kubelet does not limit a host folder.
maxDisk: 50GiB
# --hold: models that each daemon holds from the start. A pod is ready once it has them.
hold: []
# --own-hub-cache: keep Hub models in hub/ under hostPaths.models, for engines that mount that folder.
ownHubCache: false

# Folders on each node. They outlast the pods and the release, and user 1000 becomes their owner.
hostPaths:
  # Mounted at /var/lib/tensorswap. It holds the daemon's keys and what the mirror fetches.
  home: /var/lib/tensorswap
  # Mounted at /srv/tensorswap, for `add -o` and for folders to share. Other pods may mount it.
  models: /srv/tensorswap

# The mirror and the metrics have no login. Each list holds NetworkPolicy peers, and an empty one admits no pod.
networkPolicy:
  enabled: true
  # By default, the pods of every namespace, and no address outside the cluster.
  mirrorFrom:
    - namespaceSelector: {}
  metricsFrom:
    - namespaceSelector: {}

monitoring:
  # The first two need the Prometheus Operator's resource types.
  podMonitor: false
  rules: false
  # A ConfigMap that Grafana's sidecar loads.
  dashboard: false
  # Labels for all three, by which your Prometheus selects them.
  labels: {}

# How many nodes are without a ready daemon at once during an upgrade.
maxUnavailable: 10%

resources:
  requests: { cpu: 500m, memory: 512Mi }
  limits: { memory: 2Gi }

tolerations:
  - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
  - { key: amd.com/gpu, operator: Exists, effect: NoSchedule }

# These go into the pod as they are. Any other flag of the daemon can be set in env, as TENSORSWAP_<NAME>.
env: []
volumes: []
volumeMounts: []
nodeSelector: {}
affinity: {}
podLabels: {}
podAnnotations: {}
priorityClassName: ""
serviceAccountName: ""
