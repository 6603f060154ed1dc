# Made-up series, for the thresholds and for what holds an alert back. In each case the fleet `sick`
# has the trouble, and the fleet `well` comes near it.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: a silent monitor pages only if an engine of its own was in service
    interval: 1m
    input_series:
      - {series: 'up{fleet="sick",instance="a"}', values: 1 0x40}
      - {series: 'pdkv_in_service{fleet="sick",instance="a",dp_rank="0"}', values: 1 stale}
      - {series: 'up{fleet="well",instance="drained"}', values: 1 1 0x40}
      - {series: 'pdkv_in_service{fleet="well",instance="drained",dp_rank="0"}', values: 1 0 stale}
      - {series: 'up{fleet="well",instance="not a monitor"}', values: 1 0x40}
    promql_expr_test:
      - &at_the_end
        eval_time: 40m
        expr: count by (fleet, alertname) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{fleet="sick",alertname="PdkvMonitorDown"}', value: 1}]

  - name: engine 0 dies, engine 1 freezes and is then killed, and engine 2 never starts
    interval: 1m
    input_series:
      - {series: 'pdkv_routable{fleet="sick",dp_rank="0"}', values: 0x40}
      - {series: 'pdkv_in_service{fleet="sick",dp_rank="0"}', values: 1x40}
      - {series: 'pdkv_unhealthy{fleet="sick",dp_rank="0",reason="dead"}', values: 1x10 0x29}
      - {series: 'pdkv_routable{fleet="sick",dp_rank="1"}', values: 0x40}
      - {series: 'pdkv_in_service{fleet="sick",dp_rank="1"}', values: 1x40}
      - {series: 'pdkv_unhealthy{fleet="sick",dp_rank="1",reason="dead"}', values: 0x10 1x29}
      - {series: 'pdkv_up{fleet="starting",dp_rank="2"}', values: 0x40}
      - {series: 'pdkv_in_service{fleet="starting",dp_rank="2"}', values: 0x40}
      - {series: 'pdkv_up{fleet="well",dp_rank="3"}', values: 0x40}  # it was drained first
      - {series: 'pdkv_routable{fleet="well",dp_rank="3"}', values: 0x40}
      - {series: 'pdkv_in_service{fleet="well",dp_rank="3"}', values: 0x40}
      - {series: 'pdkv_unhealthy{fleet="well",dp_rank="3",reason="dead"}', values: 1x40}
    promql_expr_test:
      - eval_time: 40m
        expr: count by (dp_rank, alertname) (ALERTS)
        exp_samples:
          - {labels: '{dp_rank="0",alertname="PdkvEngineDead"}', value: 1}
          - {labels: '{dp_rank="1",alertname="PdkvEngineUnhealthy"}', value: 1}
          - {labels: '{dp_rank="2",alertname="PdkvEngineAbsent"}', value: 1}

  - name: a dead engine does not hide that another link fails, and no label `fleet` is needed
    interval: 1m
    input_series:
      - {series: 'pdkv_address_info{instance="p",dp_rank="0",address="10.0.0.1:7000"}', values: 1 stale}
      - {series: 'pdkv_routable{instance="p",dp_rank="0"}', values: 1 0x40}
      - {series: 'pdkv_in_service{instance="p",dp_rank="0"}', values: 1x40}
      - {series: 'pdkv_up{instance="d",dp_rank="0"}', values: 1x40}
      - {series: 'pdkv_pulls_total{instance="d",dp_rank="0",status="TIMEOUT"}', values: 0+9x40}
      - {series: 'pdkv_peer_pulls{instance="d",dp_rank="0",peer="10.0.0.1:7000"}', values: 32x40}
      - {series: 'pdkv_peer_failed_pulls{instance="d",dp_rank="0",peer="10.0.0.1:7000"}', values: 32x40}
      - {series: 'pdkv_peer_pulls{instance="d",dp_rank="0",peer="10.0.0.2:7000"}', values: 32x40}
      - {series: 'pdkv_peer_failed_pulls{instance="d",dp_rank="0",peer="10.0.0.2:7000"}', values: 17x40}
      - {series: 'pdkv_peer_pulls{instance="d",dp_rank="0",peer="10.0.0.3:7000"}', values: 32x40}
      - {series: 'pdkv_peer_failed_pulls{instance="d",dp_rank="0",peer="10.0.0.3:7000"}', values: 16x40}
      - {series: 'pdkv_peer_pulls{instance="d",dp_rank="0",peer="10.0.0.4:7000"}', values: 2x40}
      - {series: 'pdkv_peer_failed_pulls{instance="d",dp_rank="0",peer="10.0.0.4:7000"}', values: 2x40}
    promql_expr_test:
      - <<: *at_the_end
        exp_samples:
          - {labels: '{alertname="PdkvEngineUnhealthy"}', value: 1}
          - {labels: '{alertname="PdkvPullsFailing"}', value: 1}
    alert_rule_test:
      - eval_time: 40m
        alertname: PdkvPullsFailing
        exp_alerts:
          - exp_labels: {severity: critical, kind: failing_pulls}
            exp_annotations:
              summary: Over half of the pulls of a link or an engine fail.
              where: "engine 0 at d from 10.0.0.2:7000; "

  - name: wrong bytes that come now and then page once
    interval: 1m
    input_series:
      - {series: 'pdkv_verify_mismatches_total{fleet="sick"}', values: 0 1x18 2x20}
      - {series: 'pdkv_verify_mismatches_total{fleet="well"}', values: 0x40}
    promql_expr_test:
      - eval_time: 40m
        expr: count_over_time(ALERTS[39m30s])
        exp_samples:
          - labels: '{fleet="sick",alertname="PdkvWrongBytes",alertstate="firing",kind="wrong_bytes",severity="critical"}'
            value: 40

  - name: tickets and links that are refused for one cause page once
    interval: 1m
    input_series:
      - {series: 'pdkv_up{fleet="sick",instance="a"}', values: 1x40}
      - {series: 'pdkv_refused_tickets_total{fleet="sick",instance="a",cause="version"}', values: 0+6x40}
      - {series: 'pdkv_refused_readers_total{fleet="sick",instance="a",cause="version"}', values: 0x40}
      - {series: 'pdkv_pulls_total{fleet="sick",instance="a",status="SUCCESS"}', values: 0+94x40}
      - {series: 'pdkv_offers_total{fleet="sick",instance="a"}', values: 0+9000x40}  # which hide nothing
      - {series: 'pdkv_refused_links_total{fleet="sick",instance="a",cause="version"}', values: 0x3 1+1x36}
      - {series: 'pdkv_up{fleet="links",instance="b"}', values: 1x40}
      - {series: 'pdkv_refused_tickets_total{fleet="links",instance="b",cause="version"}', values: 0x3 6+6x36}
      - {series: 'pdkv_refused_readers_total{fleet="links",instance="b",cause="version"}', values: 0x40}
      - {series: 'pdkv_pulls_total{fleet="links",instance="b",status="SUCCESS"}', values: 0x40}
      - {series: 'pdkv_refused_links_total{fleet="links",instance="b",cause="version"}', values: 0+1x40}
      - {series: 'pdkv_up{fleet="well",instance="c"}', values: 1x40}
      - {series: 'pdkv_refused_tickets_total{fleet="well",instance="c",cause="version"}', values: 0+4x40}
      - {series: 'pdkv_refused_readers_total{fleet="well",instance="c",cause="version"}', values: 0x40}
      - {series: 'pdkv_pulls_total{fleet="well",instance="c",status="SUCCESS"}', values: 0+96x40}
    promql_expr_test:
      - <<: *at_the_end
        exp_samples:
          - {labels: '{fleet="sick",alertname="PdkvEnginesDisagree"}', value: 1}
          - {labels: '{fleet="links",alertname="PdkvLinksRefused"}', value: 1}

  - name: tickets that expire explain the offers that do
    interval: 1m
    input_series:
      - {series: 'pdkv_up{fleet="sick"}', values: 1x40}
      - {series: 'pdkv_refused_tickets_total{fleet="sick",cause="expired"}', values: 0+50x40}
      - {series: 'pdkv_refused_readers_total{fleet="sick",cause="expired"}', values: 0x40}
      - {series: 'pdkv_pulls_total{fleet="sick",status="SUCCESS"}', values: 0+50x40}
      - {series: 'pdkv_offers_released_total{fleet="sick",reason="expired"}', values: 0+50x40}
    promql_expr_test:
      - <<: *at_the_end
        exp_samples: [{labels: '{fleet="sick",alertname="PdkvTicketsRefused"}', value: 1}]

  - name: a slow link explains its queue, and a link with small pulls is not slow
    interval: 1m
    input_series:
      - {series: 'pdkv_up{fleet="sick",instance="a"}', values: 1x40}
      - {series: 'pdkv_peer_read_bytes_per_second{fleet="sick",instance="a",peer="a"}', values: 2e9x40}
      - {series: 'pdkv_peer_read_seconds{fleet="sick",instance="a",peer="a"}', values: 0.1x40}
      - {series: 'pdkv_peer_read_bytes_per_second{fleet="sick",instance="a",peer="b"}', values: 2e10x40}
      - {series: 'pdkv_pulls_total{fleet="sick",instance="a",status="LINK_BUSY"}', values: 0+2x40}
      - {series: 'pdkv_pull_duration_seconds_count{fleet="sick",instance="a"}', values: 0+100x40}
      - {series: 'pdkv_peer_read_bytes_per_second{fleet="well",peer="a"}', values: 2e9x40}
      - {series: 'pdkv_peer_read_seconds{fleet="well",peer="a"}', values: 0.001x40}
      - {series: 'pdkv_peer_read_bytes_per_second{fleet="well",peer="b"}', values: 2e10x40}
    promql_expr_test:
      - <<: *at_the_end
        exp_samples: [{labels: '{fleet="sick",alertname="PdkvSlowLink"}', value: 1}]

  - name: overload explains the tokens that are recomputed
    interval: 1m
    input_series:
      - {series: 'pdkv_up{fleet="sick"}', values: 1x40}
      - {series: 'pdkv_up{fleet="well"}', values: 1x40}
      - {series: 'pdkv_pulls_total{fleet="sick",status="LINK_BUSY"}', values: 0+20x40}
      - {series: 'pdkv_pull_duration_seconds_count{fleet="sick"}', values: 0+100x40}
      - {series: 'pdkv_recomputed_tokens_total{fleet="sick"}', values: 0+200x40}
      - {series: 'pdkv_loaded_tokens_total{fleet="sick"}', values: 0+800x40}
      - {series: 'pdkv_pulls_total{fleet="well",status="LINK_BUSY"}', values: 0+1x40}
      - {series: 'pdkv_pull_duration_seconds_count{fleet="well"}', values: 0+200x40}
    promql_expr_test:
      - <<: *at_the_end
        exp_samples: [{labels: '{fleet="sick",alertname="PdkvOverloaded"}', value: 1}]

  - name: fault reports that keep coming
    interval: 1m
    input_series:
      - {series: 'pdkv_decisions_total{fleet="sick",status="FAILED",action="report"}', values: 0+1x40}
      - {series: 'pdkv_decisions_total{fleet="well",status="FAILED",action="report"}', values: 0x37 1x2}
      - {series: 'pdkv_decisions_total{fleet="well",status="TIMEOUT",action="relink"}', values: 0+1x40}
    promql_expr_test:
      - <<: *at_the_end
        exp_samples: [{labels: '{fleet="sick",alertname="PdkvFaultReported"}', value: 1}]

  - name: prefixes that cannot be asked for, long after any engine that left
    interval: 1m
    input_series:
      - {series: 'pdkv_prefix_matches_total{fleet="sick",outcome="unreachable"}', values: 0+9x40}
      - {series: 'pdkv_prefix_matches_total{fleet="sick",outcome="matched"}', values: 0+1x40}
      - {series: 'pdkv_prefix_matches_total{fleet="well",outcome="unreachable"}', values: 0+99x8 792x31}
      - {series: 'pdkv_prefix_matches_total{fleet="well",outcome="lapsed"}', values: 0+9x40}
    promql_expr_test:
      - <<: *at_the_end
        exp_samples: [{labels: '{fleet="sick",alertname="PdkvReuseFailing"}', value: 1}]

  - name: of two symptoms, only the first is raised
    interval: 1m
    input_series:
      - {series: 'pdkv_up{fleet="sick"}', values: 1x40}
      - {series: 'pdkv_up{fleet="well"}', values: 1x40}
      - {series: 'pdkv_recomputed_tokens_total{fleet="sick"}', values: 0+60x40}
      - {series: 'pdkv_loaded_tokens_total{fleet="sick"}', values: 0+940x40}
      - {series: 'pdkv_offers_released_total{fleet="sick",reason="expired"}', values: 0+1x40}
      - {series: 'pdkv_recomputed_tokens_total{fleet="well"}', values: 0+40x40}
      - {series: 'pdkv_loaded_tokens_total{fleet="well"}', values: 0+960x40}
    promql_expr_test:
      - <<: *at_the_end
        exp_samples: [{labels: '{fleet="sick",alertname="PdkvRecomputing"}', value: 1}]

  - name: offers that expire explain a full cache
    interval: 1m
    input_series:
      - {series: 'pdkv_up{fleet="sick"}', values: 1x40}
      - {series: 'pdkv_up{fleet="well"}', values: 1x40}
      - {series: 'pdkv_offers_released_total{fleet="sick",reason="expired"}', values: 0+30x40}
      - {series: 'pdkv_offers_released_total{fleet="sick",reason="pulled"}', values: 0+70x40}
      - {series: 'pdkv_offers_open_tokens{fleet="sick"}', values: 90x40}
      - {series: 'pdkv_cache_tokens{fleet="sick"}', values: 100x40}
      - {series: 'pdkv_offers_released_total{fleet="well",reason="expired"}', values: 0+20x40}
      - {series: 'pdkv_offers_released_total{fleet="well",reason="pulled"}', values: 0+80x40}
    promql_expr_test:
      - <<: *at_the_end
        exp_samples: [{labels: '{fleet="sick",alertname="PdkvOffersExpiring"}', value: 1}]

  - name: a full staging area, and a full cache
    interval: 1m
    input_series:
      - {series: 'pdkv_staging_fullest_ratio{fleet="staging"}', values: 0.95x40}
      - {series: 'pdkv_offers_open_tokens{fleet="cache"}', values: 85x40}
      - {series: 'pdkv_cache_tokens{fleet="cache"}', values: 100x40}
      - {series: 'pdkv_staging_fullest_ratio{fleet="well"}', values: 0.85x40}
      - {series: 'pdkv_offers_open_tokens{fleet="well"}', values: 75x40}
      - {series: 'pdkv_cache_tokens{fleet="well"}', values: 100x40}
    promql_expr_test:
      - <<: *at_the_end
        exp_samples:
          - {labels: '{fleet="staging",alertname="PdkvStagingFull"}', value: 1}
          - {labels: '{fleet="cache",alertname="PdkvCacheFullOfOffers"}', value: 1}

  - name: slow reads count, and neither a rare slow link nor the wait for a prefill does
    interval: 1m
    input_series:
      - {series: 'pdkv_up{fleet="sick"}', values: 1x40}
      - {series: 'pdkv_up{fleet="well"}', values: 1x40}
      - {series: 'pdkv_pull_duration_seconds_count{fleet="sick"}', values: 0+100x40}
      - {series: 'pdkv_pull_phase_seconds_count{fleet="sick",phase="read"}', values: 0+100x40}
      - {series: 'pdkv_pull_phase_seconds_bucket{fleet="sick",phase="read",le="1.0"}', values: 0+90x40}
      - {series: 'pdkv_pull_duration_seconds_count{fleet="well"}', values: 0+1000x40}
      - {series: 'pdkv_pull_phase_seconds_count{fleet="well",phase="link"}', values: 0+1x40}
      - {series: 'pdkv_pull_phase_seconds_bucket{fleet="well",phase="link",le="1.0"}', values: 0x40}
      - {series: 'pdkv_pull_phase_seconds_count{fleet="well",phase="prefill"}', values: 0+1000x40}
      - {series: 'pdkv_pull_phase_seconds_bucket{fleet="well",phase="prefill",le="1.0"}', values: 0x40}
    promql_expr_test:
      - <<: *at_the_end
        exp_samples: [{labels: '{fleet="sick",alertname="PdkvSlowPulls"}', value: 1}]
