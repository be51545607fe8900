# Run with `promtool test rules alerts.test.yml`.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      # Within every limit
      - { series: 'steady_calls_total{job="gw",dependency="healthy",outcome="succeeded"}', values: 0+6000x20 }
      - { series: 'steady_attempts_total{job="gw",dependency="healthy"}', values: 0+6060x20 }
      - { series: 'steady_retries_total{job="gw",dependency="healthy"}', values: 0+60x20 }
      - { series: 'steady_retry_successes_total{job="gw",dependency="healthy"}', values: 0+55x20 }
      - { series: 'steady_dedupe_total{job="gw",dependency="healthy",result="replayed"}', values: 0+10x20 }
      - { series: 'steady_calls_total{job="gw",dependency="healthy",outcome="unknown"}', values: 7+0x20 }
      # High ratios, on almost no traffic
      - { series: 'steady_calls_total{job="gw",dependency="quiet",outcome="succeeded"}', values: 0+1x20 }
      - { series: 'steady_attempts_total{job="gw",dependency="quiet"}', values: 0+4x20 }
      - { series: 'steady_retries_total{job="gw",dependency="quiet"}', values: 0+2x20 }
      - { series: 'steady_retry_successes_total{job="gw",dependency="quiet"}', values: 0+0x20 }
      - { series: 'steady_dedupe_total{job="gw",dependency="quiet",result="replayed"}', values: 0+1x20 }
      - { series: 'steady_calls_total{job="gw",dependency="quiet",outcome="not-sent"}', values: 0+1x20 }
      - { series: 'steady_stops_total{job="gw",dependency="quiet",reason="shedding"}', values: 0+1x20 }
      # Held at its capacity
      - { series: 'steady_calls_total{job="gw",dependency="full",outcome="succeeded"}', values: 0+3000x20 }
      - { series: 'steady_calls_total{job="gw",dependency="full",outcome="not-sent"}', values: 0+3000x20 }
      - { series: 'steady_stops_total{job="gw",dependency="full",reason="at-limit"}', values: 0+3000x20 }
      # Many retries, which work
      - { series: 'steady_calls_total{job="gw",dependency="flaky",outcome="succeeded"}', values: 0+6000x20 }
      - { series: 'steady_attempts_total{job="gw",dependency="flaky"}', values: 0+6720x20 }
      - { series: 'steady_retries_total{job="gw",dependency="flaky"}', values: 0+720x20 }
      - { series: 'steady_retry_successes_total{job="gw",dependency="flaky"}', values: 0+700x20 }
      - { series: 'steady_dedupe_total{job="gw",dependency="flaky",result="replayed"}', values: 0+600x20 }
      # Many retries, which do not
      - { series: 'steady_calls_total{job="gw",dependency="drowning",outcome="succeeded"}', values: 0+6000x20 }
      - { series: 'steady_attempts_total{job="gw",dependency="drowning"}', values: 0+7500x20 }
      - { series: 'steady_retries_total{job="gw",dependency="drowning"}', values: 0+1500x20 }
      - { series: 'steady_retry_successes_total{job="gw",dependency="drowning"}', values: 0+150x20 }
      # An outage in which the budget sends no retries
      - { series: 'steady_calls_total{job="gw",dependency="down",outcome="succeeded"}', values: 0+0x20 }
      - { series: 'steady_attempts_total{job="gw",dependency="down"}', values: 0+6000x20 }
      - { series: 'steady_retries_total{job="gw",dependency="down"}', values: 0+0x20 }
      - { series: 'steady_retry_successes_total{job="gw",dependency="down"}', values: 0+0x20 }
      - { series: 'steady_calls_total{job="gw",dependency="down",outcome="not-sent"}', values: 0+6000x20 }
      - { series: 'steady_stops_total{job="gw",dependency="down",reason="shedding"}', values: 0+6000x20 }
      # One unknown outcome, at the tenth minute
      - { series: 'steady_calls_total{job="gw",dependency="ledger",outcome="unknown"}', values: 0+0x9 1+0x10 }
      # A server's own dedupe layer
      - { series: 'steady_dedupe_total{job="gw",dependency="self",result="ran"}', values: 0+480x20 }
      - { series: 'steady_dedupe_total{job="gw",dependency="self",result="replayed"}', values: 0+120x20 }
      - { series: 'steady_dedupe_total{job="gw",dependency="self",result="unknown"}', values: 0+0x9 1+0x10 }
    alert_rule_test:
      - eval_time: 15m
        alertname: RetryRateHigh
        exp_alerts:
          - exp_labels: { job: gw, dependency: flaky, severity: warning }
            exp_annotations: { summary: Retries to flaky are 12% of calls }
          - exp_labels: { job: gw, dependency: drowning, severity: warning }
            exp_annotations: { summary: Retries to drowning are 25% of calls }
      - eval_time: 5m
        alertname: RetryRateHigh
        exp_alerts: []
      - eval_time: 15m
        alertname: RetriesNotHelping
        exp_alerts:
          - exp_labels: { job: gw, dependency: drowning, severity: warning }
            exp_annotations: { summary: Only 10% of retries to drowning succeed }
      - eval_time: 15m
        alertname: RetryLoadHigh
        exp_alerts:
          - exp_labels: { job: gw, dependency: drowning, severity: critical }
            exp_annotations: { summary: Retries are 20% of the load on drowning }
      - eval_time: 15m
        alertname: DuplicatesSuppressed
        exp_alerts:
          - exp_labels: { job: gw, dependency: flaky, severity: warning }
            exp_annotations: { summary: 10% of requests to flaky are answered by a replay }
          - exp_labels: { job: gw, dependency: self, severity: warning }
            exp_annotations: { summary: 20% of requests to self are answered by a replay }
      - eval_time: 15m
        alertname: RetriesRefused
        exp_alerts:
          - exp_labels: { job: gw, dependency: down, severity: critical }
            exp_annotations: { summary: 100% of calls to down fail with their retries refused }
      - eval_time: 15m
        alertname: DependencyAtLimit
        exp_alerts:
          - exp_labels: { job: gw, dependency: full, severity: critical }
            exp_annotations: { summary: 50% of calls to full are refused because it is overloaded }
      - eval_time: 11m
        alertname: UnknownOutcomes
        exp_alerts:
          - exp_labels: { job: gw, dependency: ledger, severity: warning }
            exp_annotations: { summary: Writes to ledger may or may not have applied }
          - exp_labels: { job: gw, dependency: self, severity: warning }
            exp_annotations: { summary: Writes to self may or may not have applied }
      - eval_time: 20m
        alertname: UnknownOutcomes
        exp_alerts: []

  - interval: 1m
    input_series:
      - { series: 'steady_unresolved{job="shop", instance="a", layer="orders"}', values: 60x20 }
      - { series: 'steady_unresolved{job="shop", instance="b", layer="orders"}', values: 60x20 }
      - { series: 'steady_unresolved{job="shop", instance="a", layer="refunds"}', values: 150x20 }
      - { series: 'steady_unresolved_age_seconds{job="shop", layer="orders"}', values: 0+60x20 }
      - { series: 'steady_outbox_lag_seconds{job="shop", layer="outbox/mail"}', values: 0+30x20 }
    alert_rule_test:
      - { eval_time: 10m, alertname: OperationsUnresolved, exp_alerts: [] }
      - { eval_time: 10m, alertname: OutboxLagging, exp_alerts: [] }
      - eval_time: 20m
        alertname: OperationsUnresolved
        exp_alerts:
          - exp_labels: { job: shop, layer: orders, severity: warning }
            exp_annotations: { summary: An operation of orders has been in doubt for 20m 0s }
      - eval_time: 20m
        alertname: UnresolvedPilingUp
        exp_alerts:
          - exp_labels: { job: shop, layer: refunds, severity: critical }
            exp_annotations: { summary: 150 operations of refunds are in doubt }
      - eval_time: 20m
        alertname: OutboxLagging
        exp_alerts:
          - exp_labels: { job: shop, layer: outbox/mail, severity: warning }
            exp_annotations: { summary: outbox/mail is 10m 0s behind }
