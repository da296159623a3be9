# Prometheus alert rules. TierstoreDown expects the scrape job to be named tierstore.
# Each device has its own series, except for RAM's and the disk's, which carry the first device's label.
groups:
  - name: tierstore
    rules:
      - alert: TierstoreDown
        expr: up{job="tierstore"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes"

      - alert: TierstoreDeviceLost
        expr: tierstore_device_health{state="lost"} == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has lost {{ $labels.device }}"
          description: /healthz gives the cause. Every acquire on that device fails until the process is restarted.

      - alert: TierstoreDeviceDegraded
        expr: tierstore_device_health{state="degraded"} == 1
        labels: {severity: warning}
        annotations:
          summary: "Calls to {{ $labels.device }} have failed on {{ $labels.instance }}"
          description: /healthz gives the first cause. Look for Xid errors in the kernel's log.

      - alert: TierstoreStalledOnDisk
        expr: rate(tierstore_stall_seconds_sum{tier="nvme"}[5m]) > 0.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Consumers of {{ $labels.device }} on {{ $labels.instance }} wait for the disk {{ $value | humanizePercentage }} of the time"
          description: tierctl plan gives the RAM budget at which the disk falls silent.

      - alert: TierstoreOverBudget
        expr: tierstore_used_bytes > tierstore_budget_bytes
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} holds more {{ $labels.tier }}{{ if eq $labels.tier "vram" }} on {{ $labels.device }}{{ end }} than its lowered budget'
          description: Leases hold the excess. tierctl ls names their holders.

      - alert: TierstoreSlowPath
        expr: rate(tierstore_fallback_dispatches_total[5m]) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} keeps falling back to a slower path on {{ $labels.device }}"
          description: Memory cannot be pinned, or packed weights cannot be decoded. See the log and tierctl doctor.
