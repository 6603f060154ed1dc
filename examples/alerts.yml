# Example Prometheus rules for `pdkv monitor`, scraped by a job named pdkv.
# Page someone for `critical` alone: it means that KV has stopped flowing, and stays stopped.
# docs/troubleshooting.md has the remedy for each alert.
# The thresholds are starting points. Test changes with: promtool test rules alerts.test.yml
groups:
  - name: pdkv
    rules:
      - alert: PdkvMonitorDown
        expr: up{job="pdkv"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The monitor cannot be scraped, so no other pdkv alert can fire for its engines.

      # An engine is not in service while it starts, nor after it has been drained.
      - alert: PdkvEngineDead
        expr: pdkv_unhealthy{reason="dead"} == 1 unless ignoring (reason) pdkv_in_service == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Engine {{ $labels.dp_rank }} is dead. Restart it.

      # Summed, so that an engine that goes from one reason to another does not restart the clock.
      # Scaling down can leave no peer reachable; if pulls then fail, other alerts say so.
      - alert: PdkvEngineUnhealthy
        expr: |
          sum without (reason) (
            pdkv_unhealthy{reason!~"draining|sleeping|dead|no_peer_reachable|peer_incompatible"}
          ) > 0 unless pdkv_in_service == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: KV cannot flow through engine {{ $labels.dp_rank }}. `pdkv status` says why.

      - alert: PdkvEngineAbsent
        expr: pdkv_up == 0 and pdkv_in_service == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Engine {{ $labels.dp_rank }} has not started, or its monitor has another secret.

      # Each cause's share of the requests on its side of an engine: of its offers, or of its pulls.
      # An engine may have both sides, and the busy one must not hide the other's refusals.
      - record: pdkv:refused_on_the_pulling_side:rate5m
        expr: rate(pdkv_refused_tickets_total[5m]) - rate(pdkv_refused_readers_total[5m])

      - record: pdkv:refused_tickets_by_side:ratio5m
        labels: {side: pulling}
        expr: |
          pdkv:refused_on_the_pulling_side:rate5m / ignoring (cause) group_left () (
            sum without (cause) (pdkv:refused_on_the_pulling_side:rate5m)
              + ignoring (status) rate(pdkv_pulls_total{status="SUCCESS"}[5m])
          )

      - record: pdkv:refused_tickets_by_side:ratio5m
        labels: {side: offering}
        expr: |
          rate(pdkv_refused_readers_total[5m]) / ignoring (cause) group_left () (
            sum without (cause) (rate(pdkv_refused_readers_total[5m])) + rate(pdkv_offers_total[5m])
          )

      - record: pdkv:refused_tickets:ratio5m
        expr: max without (side) (pdkv:refused_tickets_by_side:ratio5m >= 0)

      - alert: PdkvEnginesDisagree
        expr: pdkv:refused_tickets:ratio5m{cause=~"signature|other_model|version"} > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Engine {{ $labels.dp_rank }} refuses {{ $value | humanizePercentage }} of tickets for the cause {{ $labels.cause }}.

      - alert: PdkvTicketsRefused
        expr: pdkv:refused_tickets:ratio5m{cause!~"signature|other_model|version"} > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Engine {{ $labels.dp_rank }} refuses {{ $value | humanizePercentage }} of tickets for the cause {{ $labels.cause }}.

      - alert: PdkvLinksRefused
        expr: rate(pdkv_refused_links_total[5m]) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Engine {{ $labels.dp_rank }} cannot work with a peer for the cause {{ $labels.cause }}.

      # A cancelled pull has not failed, and overload has an alert of its own.
      - alert: PdkvPullsFailing
        expr: |
          sum without (status) (
            rate(pdkv_pulls_total{status!~"SUCCESS|REQUEST_ALREADY_COMPLETED|LINK_BUSY"}[5m])
          ) / sum without (status) (rate(pdkv_pulls_total[5m])) > 0.5
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Engine {{ $labels.dp_rank }} fails {{ $value | humanizePercentage }} of its pulls.

      - alert: PdkvWrongBytes
        expr: increase(pdkv_verify_mismatches_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: KV has reached engine {{ $labels.dp_rank }} with the wrong bytes. A link or a device is faulty.

      - alert: PdkvOverloaded
        expr: |
          rate(pdkv_pulls_total{status="LINK_BUSY"}[5m])
            / ignoring (status) rate(pdkv_pull_duration_seconds_count[5m]) > 0.01
          or
          rate(pdkv_pull_phase_seconds_sum{phase="queue"}[5m])
            / ignoring (phase) rate(pdkv_pull_duration_seconds_count[5m]) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Engine {{ $labels.dp_rank }} has more pulls than one of its links can carry.

      - alert: PdkvSlowLink
        expr: |
          pdkv_peer_read_bytes_per_second
            < scalar(quantile(0.5, pdkv_peer_read_bytes_per_second)) / 4
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Engine {{ $labels.dp_rank }} reads from {{ $labels.peer }} at under a quarter of the usual speed.

      - alert: PdkvRecomputing
        expr: |
          rate(pdkv_recomputed_tokens_total[5m])
            / (rate(pdkv_recomputed_tokens_total[5m]) + rate(pdkv_loaded_tokens_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Engine {{ $labels.dp_rank }} recomputes {{ $value | humanizePercentage }} of its prompt tokens.

      # A pull that starts with the prefill waits for it, which is not the transfer's time.
      - alert: PdkvSlowPulls
        expr: |
          (
            rate(pdkv_pull_phase_seconds_count{phase!="prefill"}[5m])
              - ignoring (le) rate(pdkv_pull_phase_seconds_bucket{le="1.0"}[5m])
          ) / ignoring (phase) group_left rate(pdkv_pull_duration_seconds_count[5m]) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of the pulls of engine {{ $labels.dp_rank }} spend more than a second in the phase {{ $labels.phase }}.

      - alert: PdkvOffersExpiring
        expr: |
          rate(pdkv_offers_released_total{reason="expired"}[5m])
            / ignoring (reason) sum without (reason) (rate(pdkv_offers_released_total[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Nobody comes for {{ $value | humanizePercentage }} of the offers of engine {{ $labels.dp_rank }}.

      # Chats' tickets lapse all the time, and those of an engine that has gone soon stop coming.
      - alert: PdkvReuseFailing
        expr: |
          sum without (outcome) (rate(pdkv_prefix_matches_total{outcome=~"unreachable|refused"}[5m]))
            / sum without (outcome) (rate(pdkv_prefix_matches_total[5m])) > 0.5
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Engine {{ $labels.dp_rank }} cannot ask for {{ $value | humanizePercentage }} of the KV that was kept for its chats.

      - alert: PdkvCacheFullOfOffers
        expr: pdkv_offers_open_tokens / pdkv_cache_tokens > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The cache of engine {{ $labels.dp_rank }} is full of KV that waits for its readers.

      - alert: PdkvBreakerOpen
        expr: pdkv_open_breakers > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Engine {{ $labels.dp_rank }} keeps failing to pull from a prompt engine.

      - alert: PdkvStagingFull
        expr: avg_over_time(pdkv_staging_fullest_ratio[10m]) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The staging area of engine {{ $labels.dp_rank }} stays full.

      - alert: PdkvFaultReported
        expr: sum without (status, action) (increase(pdkv_decisions_total{action="report"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Engine {{ $labels.dp_rank }} has logged a fault report.
