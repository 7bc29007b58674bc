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
            / sum(rate(harmony_guard_requests_total{mode=~"guard|repair"}[30m])) > 0.005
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

      - alert: HarmonyGuardOftenPrevents
        expr: |
          sum(rate(harmony_guard_prevented_total[30m]))
            / sum(rate(harmony_guard_requests_total{mode="guard"}[30m])) > 0.05
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of turns would be malformed without the guard. Run harmony-guard doctor, and look at a capture.

      - alert: HarmonyGuardCallsToMissingTools
        expr: |
          sum(rate(harmony_guard_interventions_total{kind=~"unknown_function|unoffered_tool"}[30m]))
            / sum(rate(harmony_guard_requests_total{mode="guard"}[30m])) > 0.02
        for: 30m
        labels: {severity: info}
        annotations:
          summary: The model often calls a tool that was not offered. A prompt may name one that the request lacks.

      - alert: HarmonyGuardLoops
        expr: |
          sum(rate(harmony_guard_interventions_total{kind="loop"}[30m]))
            / sum(rate(harmony_guard_requests_total{mode="guard"}[30m])) > 0.01
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The reasoning of over 1% of turns falls into a loop. Check the sampling values and the checkpoint.

      - alert: HarmonyGuardOftenUnmasked
        expr: |
          sum by (reason) (rate(harmony_guard_stand_downs_total[30m]))
            / scalar(sum(rate(harmony_guard_requests_total{mode=~"guard|repair"}[30m]))) > 0.05
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of turns run without the mask, because of {{ $labels.reason }}."

      - alert: HarmonyGuardUnenforcedSchemas
        expr: sum(increase(harmony_guard_unenforced_schemas_total[1h])) > 0
        labels: {severity: info}
        annotations:
          summary: A strict schema is enforced only in part. The response's report names it under unenforced.

      - alert: HarmonyGuardWouldReject
        expr: sum(increase(harmony_guard_unguardable_total{reason="rejected"}[1h])) > 0
        labels: {severity: info}
        annotations:
          summary: Mode repair serves requests that mode guard would answer with a 400. Look at them before you switch.

      - alert: HarmonyGuardCaptureDrops
        expr: sum by (reason) (increase(harmony_guard_capture_drops_total[10m])) > 0
        labels: {severity: info}
        annotations:
          summary: "Capture is dropping turns ({{ $labels.reason }}). Requests are not affected. Check the disk."
