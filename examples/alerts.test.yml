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
      - {series: 'pdkv_unhealthy{dp_rank="3",reason="no_peer_reachable"}', values: 1x20}
      - {series: 'pdkv_unhealthy{dp_rank="4",reason="unreachable"}', values: 1x20}  # it is starting
      - {series: 'pdkv_in_service{dp_rank="4"}', values: 0x20}
      - {series: 'pdkv_unhealthy{dp_rank="5",reason="dead"}', values: 1x20}  # it was drained first
      - {series: 'pdkv_in_service{dp_rank="5"}', values: 0x20}
    alert_rule_test:
      - {eval_time: 2m, alertname: PdkvMonitorDown}
      - {eval_time: 2m, alertname: PdkvEngineUnhealthy}
      - {eval_time: 4m, alertname: PdkvEngineDead}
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
      - eval_time: 5m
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
      - {series: 'pdkv_pull_duration_seconds_count{dp_rank="0"}', values: 0+100x20}
      - {series: 'pdkv_pull_phase_seconds_count{dp_rank="0",phase="read"}', values: 0+100x20}
      - {series: 'pdkv_pull_phase_seconds_bucket{dp_rank="0",phase="read",le="1.0"}', values: 0+90x20}
      - {series: 'pdkv_pull_duration_seconds_count{dp_rank="1"}', values: 0+1000x20}
      - {series: 'pdkv_pull_phase_seconds_count{dp_rank="1",phase="link"}', values: 0+1x20}
      - {series: 'pdkv_pull_phase_seconds_bucket{dp_rank="1",phase="link",le="1.0"}', values: 0x20}
      - {series: 'pdkv_pull_phase_seconds_count{dp_rank="1",phase="prefill"}', values: 0+1000x20}
      - {series: 'pdkv_pull_phase_seconds_bucket{dp_rank="1",phase="prefill",le="1.0"}', values: 0x20}
      - {series: 'pdkv_offers_released_total{dp_rank="0",reason="expired"}', values: 0+25x20}
      - {series: 'pdkv_offers_released_total{dp_rank="0",reason="pulled"}', values: 0+75x20}
      - {series: 'pdkv_offers_released_total{dp_rank="1",reason="expired"}', values: 0+1x20}
      - {series: 'pdkv_offers_released_total{dp_rank="1",reason="pulled"}', values: 0+999x20}
      - {series: 'pdkv_open_breakers{dp_rank="0"}', values: 1x20}
      - {series: 'pdkv_open_breakers{dp_rank="1"}', values: 0x13 1x6}
      - {series: 'pdkv_staging_fullest_ratio{dp_rank="0"}', values: 1x20}
      - {series: 'pdkv_staging_fullest_ratio{dp_rank="1"}', values: 0.5x20}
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
          - exp_labels: {severity: warning, dp_rank: "0", phase: read}
            exp_annotations:
              summary: Over 1% of the pulls of engine 0 spend more than a second in the phase read.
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
              summary: Engine 0 keeps failing to pull from a prompt engine.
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

  - interval: 1m
    input_series:
      - {series: 'pdkv_up{dp_rank="0"}', values: 0x40}
      - {series: 'pdkv_in_service{dp_rank="0"}', values: 0x40}
      - {series: 'pdkv_up{dp_rank="1"}', values: 1x20 0x19}
      - {series: 'pdkv_in_service{dp_rank="1"}', values: 1x20 0x19}
      - {series: 'pdkv_refused_tickets_total{dp_rank="0",cause="signature"}', values: 0+30x40}
      - {series: 'pdkv_refused_tickets_total{dp_rank="0",cause="expired"}', values: 0+20x40}
      - {series: 'pdkv_pulls_total{dp_rank="0",status="SUCCESS"}', values: 0+50x40}
      - {series: 'pdkv_offers_total{dp_rank="0"}', values: 0x40}
      - {series: 'pdkv_refused_readers_total{dp_rank="0",cause="signature"}', values: 0x40}
      - {series: 'pdkv_refused_readers_total{dp_rank="0",cause="expired"}', values: 0x40}
      - {series: 'pdkv_refused_tickets_total{dp_rank="1",cause="signature"}', values: 0+1x40}
      - {series: 'pdkv_refused_tickets_total{dp_rank="1",cause="other_model"}', values: 0x32 900x7}
      - {series: 'pdkv_pulls_total{dp_rank="1",status="SUCCESS"}', values: 0+100x40}
      - {series: 'pdkv_offers_total{dp_rank="1"}', values: 0x40}
      - {series: 'pdkv_refused_readers_total{dp_rank="1",cause="signature"}', values: 0x40}
      - {series: 'pdkv_refused_readers_total{dp_rank="1",cause="other_model"}', values: 0x40}
      - {series: 'pdkv_refused_links_total{dp_rank="0",cause="other_model"}', values: 0+5x40}
      - {series: 'pdkv_refused_links_total{dp_rank="1",cause="other_model"}', values: 0x29 5x10}
      - {series: 'pdkv_pulls_total{dp_rank="0",status="LINK_FAILED"}', values: 0+140x40}
      - {series: 'pdkv_pulls_total{dp_rank="0",status="LINK_BUSY"}', values: 0+10x40}
      - {series: 'pdkv_pull_duration_seconds_count{dp_rank="0"}', values: 0+200x40}
      - {series: 'pdkv_pulls_total{dp_rank="1",status="REQUEST_ALREADY_COMPLETED"}', values: 0+900x40}
      - {series: 'pdkv_pulls_total{dp_rank="1",status="LINK_BUSY"}', values: 0+1x40}
      - {series: 'pdkv_pull_duration_seconds_count{dp_rank="1"}', values: 0+1001x40}
      - {series: 'pdkv_verify_mismatches_total{dp_rank="0"}', values: 0x32 1x7}
      - {series: 'pdkv_verify_mismatches_total{dp_rank="1"}', values: 0x40}
      - {series: 'pdkv_peer_read_bytes_per_second{dp_rank="0",peer="10.0.0.1:7000"}', values: 2e9x40}
      - {series: 'pdkv_peer_read_bytes_per_second{dp_rank="0",peer="10.0.0.2:7000"}', values: 2e10x40}
      - {series: 'pdkv_peer_read_bytes_per_second{dp_rank="1",peer="10.0.0.1:7000"}', values: 1e10x40}
      - {series: 'pdkv_offers_open_tokens{dp_rank="0"}', values: 90x40}
      - {series: 'pdkv_cache_tokens{dp_rank="0"}', values: 100x40}
      - {series: 'pdkv_offers_open_tokens{dp_rank="1"}', values: 50x40}
      - {series: 'pdkv_cache_tokens{dp_rank="1"}', values: 100x40}
      - {series: 'pdkv_prefix_matches_total{dp_rank="0",outcome="unreachable"}', values: 0+9x40}
      - {series: 'pdkv_prefix_matches_total{dp_rank="0",outcome="matched"}', values: 0+1x40}
      - {series: 'pdkv_prefix_matches_total{dp_rank="1",outcome="unreachable"}', values: 0+99x8 792x31}
      - {series: 'pdkv_prefix_matches_total{dp_rank="1",outcome="lapsed"}', values: 0+9x40}
    alert_rule_test:
      - eval_time: 35m
        alertname: PdkvReuseFailing
        exp_alerts:
          - exp_labels: {severity: warning, dp_rank: "0"}
            exp_annotations:
              summary: Engine 0 cannot ask for 90% of the KV that was kept for its chats.
      - eval_time: 35m
        alertname: PdkvEngineAbsent
        exp_alerts:
          - exp_labels: {severity: warning, dp_rank: "0"}
            exp_annotations:
              summary: Engine 0 has not started, or its monitor has another secret.
      - eval_time: 35m
        alertname: PdkvEnginesDisagree
        exp_alerts:
          - exp_labels: {severity: critical, dp_rank: "0", cause: signature}
            exp_annotations:
              summary: Engine 0 refuses 30% of tickets for the cause signature.
      - eval_time: 35m
        alertname: PdkvTicketsRefused
        exp_alerts:
          - exp_labels: {severity: warning, dp_rank: "0", cause: expired}
            exp_annotations:
              summary: Engine 0 refuses 20% of tickets for the cause expired.
      - eval_time: 35m
        alertname: PdkvLinksRefused
        exp_alerts:
          - exp_labels: {severity: critical, dp_rank: "0", cause: other_model}
            exp_annotations:
              summary: Engine 0 cannot work with a peer for the cause other_model.
      - eval_time: 35m
        alertname: PdkvPullsFailing
        exp_alerts:
          - exp_labels: {severity: critical, dp_rank: "0"}
            exp_annotations:
              summary: Engine 0 fails 70% of its pulls.
      - eval_time: 35m
        alertname: PdkvWrongBytes
        exp_alerts:
          - exp_labels: {severity: critical, dp_rank: "0"}
            exp_annotations:
              summary: KV has reached engine 0 with the wrong bytes. A link or a device is faulty.
      - eval_time: 35m
        alertname: PdkvOverloaded
        exp_alerts:
          - exp_labels: {severity: warning, dp_rank: "0"}
            exp_annotations:
              summary: Engine 0 has more pulls than one of its links can carry.
      - eval_time: 35m
        alertname: PdkvSlowLink
        exp_alerts:
          - exp_labels: {severity: warning, dp_rank: "0", peer: "10.0.0.1:7000"}
            exp_annotations:
              summary: Engine 0 reads from 10.0.0.1:7000 at under a quarter of the usual speed.
      - eval_time: 35m
        alertname: PdkvCacheFullOfOffers
        exp_alerts:
          - exp_labels: {severity: warning, dp_rank: "0"}
            exp_annotations:
              summary: The cache of engine 0 is full of KV that waits for its readers.

  # Engines that both offer and pull. Engine 0 refuses tickets as it pulls, and engine 3 its readers.
  - interval: 1m
    input_series:
      - {series: 'pdkv_refused_tickets_total{dp_rank="0",cause="other_model"}', values: 0+2x20}
      - {series: 'pdkv_refused_readers_total{dp_rank="0",cause="other_model"}', values: 0x20}
      - {series: 'pdkv_pulls_total{dp_rank="0",status="SUCCESS"}', values: 0+2x20}
      - {series: 'pdkv_offers_total{dp_rank="0"}', values: 0+100x20}
      - {series: 'pdkv_refused_tickets_total{dp_rank="1",cause="other_model"}', values: 0+2x20}
      - {series: 'pdkv_refused_readers_total{dp_rank="1",cause="other_model"}', values: 0+2x20}
      - {series: 'pdkv_pulls_total{dp_rank="1",status="SUCCESS"}', values: 0x20}
      - {series: 'pdkv_offers_total{dp_rank="1"}', values: 0+100x20}
      - {series: 'pdkv_refused_tickets_total{dp_rank="2",cause="other_model"}', values: 0+2x20}
      - {series: 'pdkv_refused_readers_total{dp_rank="2",cause="other_model"}', values: 0x20}
      - {series: 'pdkv_pulls_total{dp_rank="2",status="SUCCESS"}', values: 0+100x20}
      - {series: 'pdkv_offers_total{dp_rank="2"}', values: 0x20}
      - {series: 'pdkv_refused_tickets_total{dp_rank="3",cause="other_model"}', values: 0+2x20}
      - {series: 'pdkv_refused_readers_total{dp_rank="3",cause="other_model"}', values: 0+2x20}
      - {series: 'pdkv_pulls_total{dp_rank="3",status="SUCCESS"}', values: 0+100x20}
      - {series: 'pdkv_offers_total{dp_rank="3"}', values: 0+6x20}
    alert_rule_test:
      - eval_time: 15m
        alertname: PdkvEnginesDisagree
        exp_alerts:
          - exp_labels: {severity: critical, dp_rank: "0", cause: other_model}
            exp_annotations:
              summary: Engine 0 refuses 50% of tickets for the cause other_model.
          - exp_labels: {severity: critical, dp_rank: "3", cause: other_model}
            exp_annotations:
              summary: Engine 3 refuses 25% of tickets for the cause other_model.
