# In each case engine 0 has the trouble, and the other engines must not set the alert off.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="pdkv",instance="a"}', values: 1 0x20}
      - {series: 'up{job="pdkv",instance="b"}', values: 1x20}
      - {series: 'pdkv_unhealthy{dp_rank="0",reason="no_answer"}', values: 0 1 0 1 0x16}
      - {series: 'pdkv_unhealthy{dp_rank="0",reason="stuck_worker"}', values: 0 0 1 0 0x16}
      - {series: 'pdkv_unhealthy{dp_rank="0",reason="dead"}', values: 0 0 0 0 1x16}
      - {series: 'pdkv_unhealthy{dp_rank="1",reason="draining"}', values: 1x20}
      - {series: 'pdkv_unhealthy{dp_rank="2",reason="sleeping"}', values: 1x20}
    alert_rule_test:
      - {eval_time: 2m, alertname: PdkvMonitorDown}
      - {eval_time: 2m, alertname: PdkvEngineUnhealthy}
      - {eval_time: 3m, alertname: PdkvEngineDead}
      - eval_time: 3m
        alertname: PdkvMonitorDown
        exp_alerts:
          - exp_labels: {severity: warning, job: pdkv, instance: a}
            exp_annotations:
              summary: The monitor cannot be scraped, so no other pdkv alert can fire for its engines.
      - eval_time: 3m
        alertname: PdkvEngineUnhealthy
        exp_alerts:
          - exp_labels: {severity: critical, dp_rank: "0"}
            exp_annotations:
              summary: KV cannot flow through engine 0. `pdkv status` says why.
      - eval_time: 4m
        alertname: PdkvEngineDead
        exp_alerts:
          - exp_labels: {severity: critical, dp_rank: "0", reason: dead}
            exp_annotations:
              summary: Engine 0 is dead. Restart it.

  - interval: 1m
    input_series:
      - {series: 'pdkv_recomputed_tokens_total{dp_rank="0"}', values: 0+100x20}
      - {series: 'pdkv_loaded_tokens_total{dp_rank="0"}', values: 0+900x20}
      - {series: 'pdkv_recomputed_tokens_total{dp_rank="1"}', values: 0+10x20}
      - {series: 'pdkv_loaded_tokens_total{dp_rank="1"}', values: 0+990x20}
      - {series: 'pdkv_recomputed_tokens_total{dp_rank="2"}', values: 0x20}
      - {series: 'pdkv_loaded_tokens_total{dp_rank="2"}', values: 0x20}
      - {series: 'pdkv_pull_duration_seconds_bucket{dp_rank="0",le="1.0"}', values: 0+90x20}
      - {series: 'pdkv_pull_duration_seconds_bucket{dp_rank="0",le="2.5"}', values: 0+100x20}
      - {series: 'pdkv_pull_duration_seconds_bucket{dp_rank="0",le="+Inf"}', values: 0+100x20}
      - {series: 'pdkv_pull_duration_seconds_bucket{dp_rank="1",le="1.0"}', values: 0+999x20}
      - {series: 'pdkv_pull_duration_seconds_bucket{dp_rank="1",le="2.5"}', values: 0+1000x20}
      - {series: 'pdkv_pull_duration_seconds_bucket{dp_rank="1",le="+Inf"}', values: 0+1000x20}
      - {series: 'pdkv_offers_released_total{dp_rank="0",reason="expired"}', values: 0+25x20}
      - {series: 'pdkv_offers_released_total{dp_rank="0",reason="pulled"}', values: 0+75x20}
      - {series: 'pdkv_offers_released_total{dp_rank="1",reason="expired"}', values: 0+1x20}
      - {series: 'pdkv_offers_released_total{dp_rank="1",reason="pulled"}', values: 0+999x20}
      - {series: 'pdkv_open_breakers{dp_rank="0"}', values: 1x20}
      - {series: 'pdkv_open_breakers{dp_rank="1"}', values: 0x13 1x6}
      - {series: 'pdkv_staging_used_bytes{dp_rank="0"}', values: 128x20}
      - {series: 'pdkv_staging_bytes{dp_rank="0"}', values: 128x20}
      - {series: 'pdkv_staging_used_bytes{dp_rank="1"}', values: 64x20}
      - {series: 'pdkv_staging_bytes{dp_rank="1"}', values: 128x20}
      - {series: 'pdkv_staging_used_bytes{dp_rank="2"}', values: 0x20}
      - {series: 'pdkv_staging_bytes{dp_rank="2"}', values: 0x20}
      - {series: 'pdkv_decisions_total{dp_rank="0",status="FAILED",action="report"}', values: 0x13 1x6}
      - {series: 'pdkv_decisions_total{dp_rank="1",status="FAILED",action="report"}', values: 0 1x19}
      - {series: 'pdkv_decisions_total{dp_rank="1",status="TIMEOUT",action="relink"}', values: 0+1x20}
    alert_rule_test:
      - eval_time: 15m
        alertname: PdkvRecomputing
        exp_alerts:
          - exp_labels: {severity: warning, dp_rank: "0"}
            exp_annotations:
              summary: Engine 0 recomputes 10% of its prompt tokens.
      - eval_time: 15m
        alertname: PdkvSlowPulls
        exp_alerts:
          - exp_labels: {severity: warning, dp_rank: "0"}
            exp_annotations:
              summary: Over 1% of the pulls of engine 0 take more than a second.
      - eval_time: 15m
        alertname: PdkvOffersExpiring
        exp_alerts:
          - exp_labels: {severity: warning, dp_rank: "0"}
            exp_annotations:
              summary: Nobody comes for 25% of the offers of engine 0.
      - eval_time: 15m
        alertname: PdkvBreakerOpen
        exp_alerts:
          - exp_labels: {severity: warning, dp_rank: "0"}
            exp_annotations:
              summary: Engine 0 has stopped pulling from a prompt engine.
      - eval_time: 15m
        alertname: PdkvStagingFull
        exp_alerts:
          - exp_labels: {severity: warning, dp_rank: "0"}
            exp_annotations:
              summary: The staging area of engine 0 stays full.
      - eval_time: 15m
        alertname: PdkvFaultReported
        exp_alerts:
          - exp_labels: {severity: warning, dp_rank: "0"}
            exp_annotations:
              summary: Engine 0 has logged a fault report.
