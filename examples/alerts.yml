# Prometheus alert rules for harmony-guard. The thresholds are starting points.
groups:
  - name: harmony-guard
    rules:
      - alert: HarmonyGuardInternalError
        expr: sum by (hook) (increase(harmony_guard_errors_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "harmony-guard raised in its {{ $labels.hook }} hook. The server's log has the trace."

      - alert: HarmonyGuardMalformedUnderMask
        expr: sum(increase(harmony_guard_requests_total{mode="guard",outcome=~"repaired|unusable"}[10m])) > 0
        labels: {severity: critical}
        annotations:
          summary: A masked turn was malformed, which the grammar should make impossible.

      - alert: HarmonyGuardTokenPastMask
        expr: sum(increase(harmony_guard_stand_downs_total{reason="refused_token"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: The sampler chose a masked token. Look for NaNs, or for another logits processor.

      - alert: HarmonyGuardUnusableTurns
        expr: |
          sum(rate(harmony_guard_requests_total{outcome="unusable"}[30m]))
            / sum(rate(harmony_guard_requests_total{mode!="off"}[30m])) > 0.005
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over 0.5% of turns are beyond repair. Mode guard prevents them.

      - alert: HarmonyGuardReasoningOftenCut
        expr: |
          sum(rate(harmony_guard_reasoning_cuts_total[30m]))
            / sum(rate(harmony_guard_requests_total{mode="guard"}[30m])) > 0.1
        for: 30m
        labels: {severity: info}
        annotations:
          summary: The budget closes the reasoning of over 10% of turns. Clients' max_tokens may be too low.
