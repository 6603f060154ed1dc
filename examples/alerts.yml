# Prometheus rules (2.42 or later) for `pdkv monitor`, under any job names. If one Prometheus watches
# several fleets that exchange no KV, give each one's monitors a target label `fleet`.
#
# `critical` means that KV has stopped flowing somewhere, and pages; alertmanager.yml does that.
# docs/troubleshooting.md has the remedies. Check changes with: promtool test rules alerts.test.yml
#
# One fault shows at many engines and in many figures, but raises one alert:
# - A sick engine has an alert of its own. What its peers suffer because of it raises none.
# - Other trouble is recorded for each engine or link as `pdkv:trouble`, and has one alert for the
#   whole fleet. Its annotation `where` lists the engines.
# - A warning is held back by the alerts that would explain it. So it waits longer than they do.
#   Keep that order if you change a `for`, and keep the rules in one group, which runs in order.
groups:
  - name: pdkv
    rules:
      # Engines that are down

      # The connectors put some of the same series on the engines' own /metrics. Rules that use
      # those keep only the monitors', by matching with this.
      - record: pdkv:monitored
        expr: last_over_time(pdkv_up[5m])

      # An engine is not in service while it starts, nor once it has been drained or put to sleep.
      # A monitor that restarts takes a dead engine for one that is starting, so the alert remembers.
      - record: pdkv:down
        expr: |
          pdkv_routable == 0 and on (job, instance, dp_rank) (
            pdkv_in_service == 1
            or
            pdkv_unhealthy{reason="unreachable"} == 1 and on (job, instance, dp_rank)
              ALERTS{alertname=~"PdkvEngineDead|PdkvEngineUnhealthy", alertstate="firing"}
          )

      - alert: PdkvMonitorDown
        expr: |
          up == 0 and on (job, instance) (
            last_over_time(pdkv_in_service[5m]) == 1 or ALERTS{alertname="PdkvMonitorDown"}
          )
        for: 5m
        keep_firing_for: 5m
        labels: {severity: critical}
        annotations:
          summary: The monitor at {{ $labels.instance }} is silent, and its engines were in service. Its host may be lost.

      # Whichever of these two fires first stays, so a frozen engine that is killed pages once.
      - alert: PdkvEngineDead
        expr: |
          pdkv:down
            and on (job, instance, dp_rank) (
              pdkv_unhealthy{reason="dead"} == 1
                or ALERTS{alertname="PdkvEngineDead", alertstate="firing"}
            )
            unless on (job, instance, dp_rank)
              ALERTS{alertname="PdkvEngineUnhealthy", alertstate="firing"}
        for: 1m
        keep_firing_for: 5m
        labels: {severity: critical}
        annotations:
          summary: Engine {{ $labels.dp_rank }} at {{ $labels.instance }} is dead. Restart it.

      - alert: PdkvEngineUnhealthy
        expr: |
          pdkv:down unless on (job, instance, dp_rank)
            ALERTS{alertname="PdkvEngineDead", alertstate="firing"}
        for: 3m
        keep_firing_for: 5m
        labels: {severity: critical}
        annotations:
          summary: KV cannot flow through engine {{ $labels.dp_rank }} at {{ $labels.instance }}. `pdkv status` says why.

      # The same engines, by the address at which their peers know them.
      - record: pdkv:down_peers
        expr: |
          group by (fleet, peer) (
            label_replace(last_over_time(pdkv_address_info[1d]), "peer", "$1", "address", "(.*)")
              and on (job, instance, dp_rank) pdkv:down
            or
            label_replace(last_over_time(pdkv_address_info[1d]), "peer", "$1", "address", "(.*)")
              and on (job, instance) ALERTS{alertname="PdkvMonitorDown"}
          )

      # KV that does not flow between engines that are up

      - record: pdkv:trouble
        labels: {kind: wrong_bytes}
        expr: increase(pdkv_verify_mismatches_total[5m]) > 0

      - alert: PdkvWrongBytes
        expr: count by (fleet, kind) (pdkv:trouble{kind="wrong_bytes"})
        keep_firing_for: 1h
        labels: {severity: critical}
        annotations:
          summary: KV has arrived with the wrong bytes. A link or a device is faulty.
          where: &where >-
            {{ range printf "topk(10, pdkv:trouble{fleet=%q,kind=%q,cause=%q})" $labels.fleet $labels.kind $labels.cause | query -}}
            engine {{ .Labels.dp_rank }} at {{ .Labels.instance }}
            {{- with .Labels.peer }} from {{ . }}{{ end }}
            {{- with .Labels.phase }} in {{ . }}{{ end }};
            {{ end }}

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

      # Any API client can send a bad ticket, and a few are a large share of a quiet engine's.
      - record: pdkv:trouble
        labels: {kind: refused_tickets}
        expr: |
          pdkv:refused_tickets:ratio5m > 0.05 and on (fleet, cause) sum by (fleet, cause) (
            increase(pdkv_refused_tickets_total[5m]) and on (job, instance, dp_rank) pdkv:monitored
          ) > 10

      - record: pdkv:trouble
        labels: {kind: refused_links}
        expr: rate(pdkv_refused_links_total[5m]) > 0 and on (job, instance, dp_rank) pdkv:monitored

      # An engine that comes back with another secret or protocol is a stranger to its monitor too,
      # and has paged already.
      - record: pdkv:down_as_a_stranger
        expr: |
          pdkv:down and on (job, instance, dp_rank)
            last_over_time(pdkv_unhealthy{reason=~"unreachable|incompatible"}[2m]) == 1

      # Engines that differ may refuse both tickets and links. Whichever alert fires first stays.
      - alert: PdkvEnginesDisagree
        expr: |
          count by (fleet, kind, cause) (
            pdkv:trouble{kind="refused_tickets", cause=~"signature|other_model|version"}
          )
            unless on (fleet, cause) ALERTS{alertname="PdkvLinksRefused", alertstate="firing"}
            unless on (fleet) pdkv:down_as_a_stranger
        for: 10m
        keep_firing_for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 5% of tickets are refused for the cause {{ $labels.cause }}.
          where: *where

      - alert: PdkvLinksRefused
        expr: |
          count by (fleet, kind, cause) (pdkv:trouble{kind="refused_links"})
            unless on (fleet, cause) ALERTS{alertname="PdkvEnginesDisagree", alertstate="firing"}
            unless on (fleet) pdkv:down_as_a_stranger
        for: 10m
        keep_firing_for: 5m
        labels: {severity: critical}
        annotations:
          summary: Engines cannot link, for the cause {{ $labels.cause }}.
          where: *where

      # A pull has not failed if it was cancelled, or refused for overload or for its ticket.
      - record: pdkv:failed_pulls:rate5m
        expr: |
          sum without (status) (rate(pdkv_pulls_total{
            status!~"SUCCESS|REQUEST_ALREADY_COMPLETED|LINK_BUSY|PARAM_INVALID|.*_NOT_EXIST"
          }[5m])) and on (job, instance, dp_rank) pdkv:monitored

      # A link's latest pulls may be minutes old, so its engine must still be failing some.
      # Its count of those may be another rank's, but its decisions are every rank's.
      - record: pdkv:failing_links
        expr: |
          last_over_time(pdkv_peer_failed_pulls[2m]) >= 3
            > last_over_time(pdkv_peer_pulls[2m]) / 2
            and on (job, instance, dp_rank) (
              pdkv:failed_pulls:rate5m > 0 or rate(pdkv_decisions_total[5m]) > 0
            )

      # An engine's failures may also be on no one link, as when it cannot find a peer by its name.
      - record: pdkv:trouble
        labels: {kind: failing_pulls}
        expr: |
          (
            pdkv:failing_links unless on (fleet, peer) pdkv:down_peers
            or
            pdkv:failed_pulls:rate5m / sum without (status) (
              rate(pdkv_pulls_total{status!="REQUEST_ALREADY_COMPLETED"}[5m])
            ) > 0.5
              unless on (job, instance, dp_rank) pdkv:failing_links
              unless on (fleet) pdkv:down_peers
          )
            unless on (job, instance, dp_rank) pdkv:down
            unless on (job, instance, dp_rank) pdkv:trouble{kind=~"wrong_bytes|refused_links"}

      - alert: PdkvPullsFailing
        expr: count by (fleet, kind) (pdkv:trouble{kind="failing_pulls"})
        for: 10m
        keep_firing_for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over half of the pulls of a link or an engine fail.
          where: *where

      - record: pdkv:paging
        expr: count by (fleet) (ALERTS{alertname=~"Pdkv.*", severity="critical", alertstate="firing"})

      # Warnings that name a cause. A page holds them back.

      # Small pulls have a low speed on any link, so the reads must also take noticeable time.
      - record: pdkv:trouble
        labels: {kind: slow_link}
        expr: |
          last_over_time(pdkv_peer_read_bytes_per_second[2m])
            < on (fleet) group_left ()
              quantile by (fleet) (0.5, last_over_time(pdkv_peer_read_bytes_per_second[2m])) / 4
            and last_over_time(pdkv_peer_read_seconds[2m]) > 0.02

      - alert: PdkvSlowLink
        expr: count by (fleet, kind) (pdkv:trouble{kind="slow_link"}) unless on (fleet) pdkv:paging
        for: 15m
        keep_firing_for: 5m
        labels: {severity: warning}
        annotations:
          summary: A link reads at under a quarter of the usual speed.
          where: *where

      - record: pdkv:trouble
        labels: {kind: overload}
        expr: |
          (
            rate(pdkv_pulls_total{status="LINK_BUSY"}[5m])
              / ignoring (status) rate(pdkv_pull_duration_seconds_count[5m]) > 0.01
            or
            rate(pdkv_pull_phase_seconds_sum{phase="queue"}[5m])
              / ignoring (phase) rate(pdkv_pull_duration_seconds_count[5m]) > 0.5
          )
            and on (job, instance, dp_rank) pdkv:monitored
            unless on (job, instance, dp_rank) (pdkv:trouble{kind="slow_link"} or pdkv:failing_links)

      - alert: PdkvOverloaded
        expr: count by (fleet, kind) (pdkv:trouble{kind="overload"}) unless on (fleet) pdkv:paging
        for: 15m
        keep_firing_for: 5m
        labels: {severity: warning}
        annotations:
          summary: A link has more pulls than it can carry.
          where: *where

      - alert: PdkvTicketsRefused
        expr: |
          count by (fleet, kind, cause) (
            pdkv:trouble{kind="refused_tickets", cause!~"signature|other_model|version"}
          ) unless on (fleet) pdkv:paging
        for: 15m
        keep_firing_for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of tickets are refused for the cause {{ $labels.cause }}.
          where: *where

      - record: pdkv:trouble
        labels: {kind: fault_reports}
        expr: |
          sum without (status, action) (rate(pdkv_decisions_total{action="report"}[5m])) > 0
            unless on (job, instance, dp_rank) pdkv:failing_links

      - alert: PdkvFaultReported
        expr: count by (fleet, kind) (pdkv:trouble{kind="fault_reports"}) unless on (fleet) pdkv:paging
        for: 15m
        keep_firing_for: 5m
        labels: {severity: warning}
        annotations:
          summary: Reads keep failing with a code that names no cause. The log has fault reports.
          where: *where

      # Chats' tickets lapse all the time, and those of an engine that has gone soon stop coming.
      - record: pdkv:trouble
        labels: {kind: failing_reuse}
        expr: |
          sum without (outcome) (rate(pdkv_prefix_matches_total{outcome=~"unreachable|refused"}[5m]))
            / sum without (outcome) (rate(pdkv_prefix_matches_total[5m])) > 0.5

      - alert: PdkvReuseFailing
        expr: count by (fleet, kind) (pdkv:trouble{kind="failing_reuse"}) unless on (fleet) pdkv:paging
        for: 30m
        keep_firing_for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over half of the KV that was kept for chats cannot be asked for.
          where: *where

      # One that was drained and stopped is `dead`, and nobody waits for it.
      - alert: PdkvEngineAbsent
        expr: |
          pdkv_up == 0 and pdkv_in_service == 0
            unless ignoring (reason) pdkv_unhealthy{reason="dead"} == 1
            unless on (fleet) pdkv:paging
        for: 30m
        keep_firing_for: 5m
        labels: {severity: warning}
        annotations:
          summary: Engine {{ $labels.dp_rank }} at {{ $labels.instance }} has not started, or its monitor has another secret.

      # Warnings that name only a symptom. Any other alert holds them back.

      - record: pdkv:trouble
        labels: {kind: recomputing}
        expr: |
          rate(pdkv_recomputed_tokens_total[5m])
            / (rate(pdkv_recomputed_tokens_total[5m]) + rate(pdkv_loaded_tokens_total[5m])) > 0.05
            and on (job, instance, dp_rank) pdkv:monitored

      - alert: PdkvRecomputing
        expr: |
          count by (fleet, kind) (pdkv:trouble{kind="recomputing"}) unless on (fleet)
            ALERTS{alertname=~"Pdkv.*", alertname!="PdkvRecomputing", alertstate="firing"}
        for: 20m
        keep_firing_for: 5m
        labels: {severity: warning}
        annotations:
          summary: Pulls leave over 5% of their tokens to recompute.
          where: *where

      # Some offers always expire, since clients leave between the two engines.
      - record: pdkv:trouble
        labels: {kind: expiring_offers}
        expr: |
          rate(pdkv_offers_released_total{reason="expired"}[5m])
            / ignoring (reason) sum without (reason) (rate(pdkv_offers_released_total[5m])) > 0.25
            and on (job, instance, dp_rank) pdkv:monitored

      - alert: PdkvOffersExpiring
        expr: |
          count by (fleet, kind) (pdkv:trouble{kind="expiring_offers"}) unless on (fleet)
            ALERTS{alertname=~"Pdkv.*", alertname!="PdkvOffersExpiring", alertstate="firing"}
        for: 20m
        keep_firing_for: 5m
        labels: {severity: warning}
        annotations:
          summary: Nobody comes for over a quarter of an engine's offers.
          where: *where

      - record: pdkv:trouble
        labels: {kind: full_staging}
        expr: avg_over_time(pdkv_staging_fullest_ratio[5m]) > 0.9

      - alert: PdkvStagingFull
        expr: |
          count by (fleet, kind) (pdkv:trouble{kind="full_staging"}) unless on (fleet)
            ALERTS{alertname=~"Pdkv.*", alertname!="PdkvStagingFull", alertstate="firing"}
        for: 20m
        keep_firing_for: 5m
        labels: {severity: warning}
        annotations:
          summary: A staging area stays over 90% full.
          where: *where

      - record: pdkv:trouble
        labels: {kind: full_cache}
        expr: avg_over_time(pdkv_offers_open_tokens[5m]) / avg_over_time(pdkv_cache_tokens[5m]) > 0.8

      - alert: PdkvCacheFullOfOffers
        expr: |
          count by (fleet, kind) (pdkv:trouble{kind="full_cache"}) unless on (fleet)
            ALERTS{alertname=~"Pdkv.*", alertname!="PdkvCacheFullOfOffers", alertstate="firing"}
        for: 25m
        keep_firing_for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 80% of an engine's cache is KV that waits for its readers.
          where: *where

      # A pull that starts with the prefill waits for it, which is not the transfer's time.
      - record: pdkv:trouble
        labels: {kind: slow_pulls}
        expr: |
          (
            rate(pdkv_pull_phase_seconds_count{phase!="prefill"}[5m])
              - ignoring (le) rate(pdkv_pull_phase_seconds_bucket{le="1.0"}[5m])
          ) / ignoring (phase) group_left rate(pdkv_pull_duration_seconds_count[5m]) > 0.01
            and on (job, instance, dp_rank) pdkv:monitored

      - alert: PdkvSlowPulls
        expr: |
          count by (fleet, kind) (pdkv:trouble{kind="slow_pulls"}) unless on (fleet)
            ALERTS{alertname=~"Pdkv.*", alertname!="PdkvSlowPulls", alertstate="firing"}
        for: 25m
        keep_firing_for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of an engine's pulls spend more than a second in one phase.
          where: *where
