# For `promtool test rules`. Instance a is in trouble, and b is not.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="tierstore",instance="a"}', values: 0x40}
      - {series: 'up{job="tierstore",instance="b"}', values: 1 0 1x38}
      - {series: 'tierstore_device_health{instance="a",state="degraded"}', values: 0 1 0x38}
      - {series: 'tierstore_device_health{instance="a",state="lost"}', values: 0 0 1x38}
      - {series: 'tierstore_device_health{instance="b",state="healthy"}', values: 1x40}
      - {series: 'tierstore_stall_seconds_sum{instance="a",device="cuda:1",tier="nvme"}', values: 0+30x40}
      - {series: 'tierstore_stall_seconds_sum{instance="a",device="cuda:0",tier="nvme"}', values: 0+6x40}
      - {series: 'tierstore_stall_seconds_sum{instance="b",tier="nvme"}', values: 0+6x40}
      - {series: 'tierstore_stall_seconds_sum{instance="b",tier="ram"}', values: 0+50x40}
      - {series: 'tierstore_budget_bytes{instance="a",tier="vram"}', values: 8x40}
      - {series: 'tierstore_used_bytes{instance="a",tier="vram"}', values: 9x40}
      - {series: 'tierstore_budget_bytes{instance="b",tier="vram"}', values: 8x40}
      - {series: 'tierstore_used_bytes{instance="b",tier="vram"}', values: 9 9 8x38}
      - {series: 'tierstore_fallback_dispatches_total{instance="a"}', values: 0+1x40}
      - {series: 'tierstore_fallback_dispatches_total{instance="b"}', values: 0 5x39}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 1m
        exp_samples:
          - {labels: '{alertname="TierstoreDeviceDegraded",instance="a"}', value: 1}
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="TierstoreDown",instance="a"}', value: 1}
          - {labels: '{alertname="TierstoreDeviceLost",instance="a"}', value: 1}
          - {labels: '{alertname="TierstoreStalledOnDisk",instance="a"}', value: 1}
          - {labels: '{alertname="TierstoreOverBudget",instance="a"}', value: 1}
          - {labels: '{alertname="TierstoreSlowPath",instance="a"}', value: 1}
    alert_rule_test:
      - alertname: TierstoreStalledOnDisk
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, device: 'cuda:1', tier: nvme}
            exp_annotations:
              summary: Consumers of cuda:1 on a wait for the disk 50% of the time
              description: tierctl plan gives the RAM budget at which the disk falls silent.
  - interval: 1m
    input_series:
      - {series: 'tierstore_budget_bytes{instance="a",device="cuda:0",tier="ram"}', values: 8x10}
      - {series: 'tierstore_used_bytes{instance="a",device="cuda:0",tier="ram"}', values: 9x10}
      - {series: 'tierstore_budget_bytes{instance="a",device="cuda:0",tier="vram"}', values: 20x10}
      - {series: 'tierstore_used_bytes{instance="a",device="cuda:0",tier="vram"}', values: 9x10}
      - {series: 'tierstore_budget_bytes{instance="a",device="cuda:1",tier="vram"}', values: 8x10}
      - {series: 'tierstore_used_bytes{instance="a",device="cuda:1",tier="vram"}', values: 9x10}
    alert_rule_test:
      - alertname: TierstoreOverBudget
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, device: 'cuda:0', tier: ram}
            exp_annotations:
              summary: a holds more ram than its lowered budget
              description: Leases hold the excess. tierctl ls names their holders.
          - exp_labels: {severity: warning, instance: a, device: 'cuda:1', tier: vram}
            exp_annotations:
              summary: a holds more vram on cuda:1 than its lowered budget
              description: Leases hold the excess. tierctl ls names their holders.
