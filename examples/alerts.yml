# Example Prometheus rules for `pdkv monitor`, scraped by a job named pdkv.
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

      - alert: PdkvEngineDead
        expr: pdkv_unhealthy{reason="dead"} == 1
        labels: {severity: critical}
        annotations:
          summary: Engine {{ $labels.dp_rank }} is dead. Restart it.

      # Summed, so that an engine that goes from one reason to another does not restart the clock.
      - alert: PdkvEngineUnhealthy
        expr: sum without (reason) (pdkv_unhealthy{reason!~"draining|sleeping|dead"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: KV cannot flow through engine {{ $labels.dp_rank }}. `pdkv status` says why.

      - alert: PdkvRecomputing
        expr: |
          rate(pdkv_recomputed_tokens_total[5m])
            / (rate(pdkv_recomputed_tokens_total[5m]) + rate(pdkv_loaded_tokens_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Engine {{ $labels.dp_rank }} recomputes {{ $value | humanizePercentage }} of its prompt tokens.

      - alert: PdkvSlowPulls
        expr: histogram_quantile(0.99, rate(pdkv_pull_duration_seconds_bucket[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of the pulls of engine {{ $labels.dp_rank }} take more than a second.

      - alert: PdkvOffersExpiring
        expr: |
          rate(pdkv_offers_released_total{reason="expired"}[5m])
            / ignoring (reason) sum without (reason) (rate(pdkv_offers_released_total[5m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Nobody comes for {{ $value | humanizePercentage }} of the offers of engine {{ $labels.dp_rank }}.

      - alert: PdkvBreakerOpen
        expr: pdkv_open_breakers > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Engine {{ $labels.dp_rank }} has stopped pulling from a prompt engine.

      - alert: PdkvStagingFull
        expr: avg_over_time(pdkv_staging_used_bytes[10m]) / pdkv_staging_bytes > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The staging area of engine {{ $labels.dp_rank }} stays full.

      - alert: PdkvFaultReported
        expr: sum without (status, action) (increase(pdkv_decisions_total{action="report"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Engine {{ $labels.dp_rank }} has logged a fault report.
