# For coordinators and leaders scraped as one job. The chart puts its own job in each selector.
groups:
  - name: longleaf
    rules:
      - alert: LongleafNotServing
        expr: absent(longleaf_groups{job="longleaf", state="ready"} > 0)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No coordinator has a ready group.
          action: Run `longleaf status` for each group's reason, then read its leader's log.

      - alert: LongleafRequestsFailing
        expr: |
          sum by (job) (rate(longleaf_request_errors_total{job="longleaf", code=~"UNAVAILABLE|INTERNAL|UNKNOWN|DATA_LOSS"}[5m]))
            > 0.01 * sum by (job) (rate(longleaf_request_success_total{job="longleaf"}[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The server fails more than one request for each hundred that it answers.
          action: Find the code in the dashboard's errors panel, and its reason in the coordinator's log.

      - alert: LongleafGroupDown
        expr: longleaf_group_ready{job="longleaf"} == 0 or up{job="longleaf"} == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is not ready, or does not answer."
          action: Unless it is still downloading, look for a pod of its group that is pending or out of memory.

      - alert: LongleafGroupRefused
        expr: max by (job) (longleaf_groups{job="longleaf", state="refused"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A group is unused, since it has another model, settings or protocol version.
          action: Run `longleaf status`, which names the difference; then finish the upgrade or roll it back.

      - alert: LongleafGroupUnstable
        expr: increase(longleaf_group_formations_total{job="longleaf"}[30m]) > 3
        labels: {severity: warning}
        annotations:
          summary: The group of {{ $labels.instance }} keeps breaking up and forming again.
          action: Its leader logs "group broke up" with the rank at fault; check that rank's node, GPU and network.

      - alert: LongleafOverloaded
        expr: sum by (job) (rate(longleaf_request_errors_total{job="longleaf", code="RESOURCE_EXHAUSTED"}[5m])) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Requests are refused because the queues are full.
          action: Add groups, or raise autoscaling.maxGroups. A longer --max-queue only helps with bursts.

      - alert: LongleafQueueSlow
        expr: histogram_quantile(0.9, sum by (job, le) (rate(longleaf_request_queue_time_seconds_bucket{job="longleaf"}[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A tenth of the requests wait more than 10 s for their first step.
          action: If KV pressure is near 1, enlarge the KV pools; otherwise add groups.

      - alert: LongleafPreempting
        expr: rate(longleaf_num_preemptions_total{job="longleaf"}[5m]) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Sequences on {{ $labels.instance }} keep losing their pages and computing them again.
          action: Size --device-kv and --host-kv with `longleaf plan`, or lower --max-running.

      - alert: LongleafFetchMisses
        expr: |
          rate(longleaf_kv_fetch_misses_total{job="longleaf"}[5m])
            > rate(longleaf_kv_fetch_hits_total{job="longleaf"}[5m])
        for: 30m
        labels: {severity: info}
        annotations:
          summary: Most blocks that {{ $labels.instance }} retrieves come from host memory.
          action: If tokens are too slow, raise --device-kv, or lower --retrieve or --max-running.
