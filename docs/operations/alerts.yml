# Prometheus rules. The runbook in ../operations.md says what to do about each alert.
# Each ratio has a floor on its traffic, so that one retry by a quiet client wakes nobody.
groups:
  - name: tower-steady
    rules:
      - record: job_dependency:steady_calls:rate5m
        expr: sum by (job, dependency) (rate(steady_calls_total[5m]))
      - record: job_dependency:steady_retries:rate5m
        expr: sum by (job, dependency) (rate(steady_retries_total[5m]))

      - alert: RetryRateHigh
        expr: (job_dependency:steady_retries:rate5m > 0.1) / job_dependency:steady_calls:rate5m > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Retries to {{ $labels.dependency }} are {{ $value | humanizePercentage }} of calls"

      - alert: RetriesNotHelping
        expr: |
          sum by (job, dependency) (rate(steady_retry_successes_total[5m]))
            / (job_dependency:steady_retries:rate5m > 0.1) < 0.25
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Only {{ $value | humanizePercentage }} of retries to {{ $labels.dependency }} succeed"

      - alert: RetryLoadHigh
        expr: |
          (job_dependency:steady_retries:rate5m > 1)
            / sum by (job, dependency) (rate(steady_attempts_total[5m])) > 0.15
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "Retries are {{ $value | humanizePercentage }} of the load on {{ $labels.dependency }}"

      # A client divides by its calls. A server has none, and divides by its keyed requests.
      - alert: DuplicatesSuppressed
        expr: |
          (sum by (job, dependency) (rate(steady_dedupe_total{result="replayed"}[5m])) > 0.1)
            / (job_dependency:steady_calls:rate5m or sum by (job, dependency) (rate(steady_dedupe_total[5m])))
            > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.dependency }} are answered by a replay"

      # In a long outage the budget sends no retries, so the alerts above fall silent.
      - alert: RetriesRefused
        expr: |
          (sum by (job, dependency) (rate(steady_stops_total{reason=~"budget|shedding|breaker-open"}[5m])) > 0.1)
            / job_dependency:steady_calls:rate5m > 0.05
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls to {{ $labels.dependency }} fail with their retries refused"

      - alert: DependencyAtLimit
        expr: |
          (sum by (job, dependency) (rate(steady_stops_total{reason="at-limit"}[5m])) > 0.1)
            / job_dependency:steady_calls:rate5m > 0.01
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls to {{ $labels.dependency }} are refused because it is overloaded"

      - alert: UnknownOutcomes
        expr: |
          sum by (job, dependency) (
            increase(steady_calls_total{outcome="unknown"}[5m])
              or increase(steady_dedupe_total{result="unknown"}[5m])
          ) > 0
        labels: { severity: warning }
        annotations:
          summary: "Writes to {{ $labels.dependency }} may or may not have applied"

      # Every replica counts the same store.
      - alert: OperationsUnresolved
        expr: max by (job, layer) (steady_unresolved_age_seconds) > 900
        labels: { severity: warning }
        annotations:
          summary: "An operation of {{ $labels.layer }} has been in doubt for {{ $value | humanizeDuration }}"

      - alert: UnresolvedPilingUp
        expr: max by (job, layer) (steady_unresolved) > 100
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value }} operations of {{ $labels.layer }} are in doubt"

      - alert: OutboxLagging
        expr: max by (job, layer) (steady_outbox_lag_seconds) > 300
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.layer }} is {{ $value | humanizeDuration }} behind"
