# A Prometheus rule file. The chart also makes a PrometheusRule of it.
groups:
  - name: tensorswap
    rules:
      - alert: TensorSwapDown
        # The second part picks out the daemons, whatever their job is called.
        expr: up == 0 and on (job, instance) last_over_time(tensorswap_ready[1d])
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: The daemon on {{ $labels.instance }} does not answer.
          description: Programs on that machine have no mirror. See the daemon's log.

      - alert: TensorSwapNotReady
        expr: tensorswap_ready == 0
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: The daemon on {{ $labels.instance }} has not been ready for an hour.
          description: It is still checking its models, or lacks one that --hold names. See tensorswap status.

      - alert: TensorSwapModelBroken
        expr: sum by (job, instance) (tensorswap_models{state=~"stale|retrying|failed"}) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: A model on {{ $labels.instance }} has changed or cannot be fetched.
          description: tensorswap status names it, and gives the reason.

      - alert: TensorSwapBlocksLost
        expr: sum by (job, instance) (tensorswap_wants{state="lost"}) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The daemon on {{ $labels.instance }} needs blocks that no reachable peer has.
          description: Bring back a member that holds the model, or rm it.

      - alert: TensorSwapWrongBytes
        expr: >-
          increase(tensorswap_peer_errors_total{code="BAD_BLOCK"}[1h]) > 0
          or increase(tensorswap_mirror_refusals_total{reason="bad_hash"}[1h]) > 0
        labels: { severity: warning }
        annotations:
          summary: A peer or the Hub sent {{ $labels.instance }} bytes that failed their hash.
          description: They were refused. tensorswap peers shows such a peer as banned, and the log names the file.

      - alert: TensorSwapMirrorFailing
        # Clients ask for optional files all the time, so not_found is no failure.
        expr: sum by (job, instance) (rate(tensorswap_mirror_refusals_total{reason=~"unavailable|failed"}[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The mirror on {{ $labels.instance }} keeps failing requests.
          description: The Hub or the member that holds a model may be unreachable. The log gives each reason.

      - alert: TensorSwapDiskCapNearlyHeld
        # Pulls fill the cap by design, so only what cannot be evicted counts. A cap of 0 means none.
        expr: (tensorswap_disk_used_bytes - tensorswap_disk_evictable_bytes) / (tensorswap_disk_cap_bytes > 0) > 0.9
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: Over 90% of the disk cap on {{ $labels.instance }} cannot be evicted.
          description: Remove or unpin models, or raise --max-disk.

      - alert: TensorSwapOverDiskCap
        expr: increase(tensorswap_disk_refusals_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: The daemon on {{ $labels.instance }} refused a model that does not fit under its disk cap.
          description: Remove or unpin models, or raise --max-disk.

      - alert: TensorSwapChannelFailing
        expr: tensorswap_channels{state="failing"} > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The daemon on {{ $labels.instance }} cannot serve a channel.
          description: tensorswap status names it, and gives the reason.

      - alert: TensorSwapWorkerSlow
        expr: sum by (job, instance, cause) (rate(tensorswap_round_delay_seconds_total{who="self"}[15m])) > 0.25
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The worker on {{ $labels.instance }} holds its group up for over a quarter of the time ({{ $labels.cause }}).
          description: If it is late, look at its processor and its data loader. If it is the link, look at its network.

      - alert: TensorSwapRoundsFailing
        expr: sum by (job, instance, code) (rate(tensorswap_round_failures_total[15m])) > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: The rounds of the worker on {{ $labels.instance }} keep failing with {{ $labels.code }}.
          description: The training program gets each error, with its reason.
