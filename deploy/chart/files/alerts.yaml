# Prometheus rules. They expect a `node` label, and a `job` with "fastdp" in it, from the scrape.
groups:
  - name: fastdp
    rules:
      - alert: GpuUnhealthy
        expr: fastdp_device_fault{check!~"cordon|heal"} unless on (node, address) fastdp_device_missing
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.node }}: {{ $labels.reason }}"
      # The look back bridges a restart of fastdp. A GPU that is on the bus may wait for its driver.
      - alert: GpuMissing
        expr: |-
          max by (node, resource, address) (max_over_time(fastdp_device_missing[5m]))
          unless on (node, address) (fastdp_device_healthy unless on (node, address) fastdp_device_missing)
          unless on (node, address) (fastdp_gpu_unserved unless on (node, address) fastdp_gpu_unserved offset 15m)
          and on (node) fastdp_build_info
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.address }} on {{ $labels.node }} has vanished"
      # The wait is for a driver that loads after fastdp has started.
      - alert: TooFewGpus
        expr: max by (node, resource) (fastdp_gpus_expected - fastdp_gpus_found) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.node }} lacks {{ $value }} of the GPUs that {{ $labels.resource }} expects"
      - alert: GpuIdle
        expr: max by (node, device, address, namespace, pod) (fastdp_gpu_wasted_seconds_total) / 3600 > 0
        labels: {severity: info}
        annotations:
          summary: '{{ $labels.namespace }}/{{ $labels.pod }} has left {{ $labels.device }} on {{ $labels.node }} idle: {{ printf "%.1f" $value }} GPU-hours lost'
      - alert: GpuNotServed
        expr: max by (node, address, reason) (fastdp_gpu_unserved{cause="unusable"})
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.address }} on {{ $labels.node }} is not served: {{ $labels.reason }}"
      # These two go by the fault's time, since it may have passed between two scrapes.
      - alert: GpuMemoryError
        expr: |-
          time() - max by (node, resource, device, address) (
            max_over_time(fastdp_device_last_fault_timestamp_seconds{check="ras"}[1h])
          ) < 3600
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.node }} had an uncorrectable memory error"
      - alert: GpuHadFault
        expr: |-
          time() - max by (node, resource, device, address, check) (
            max_over_time(fastdp_device_last_fault_timestamp_seconds{check=~"xid|recovery|ecc|remap|reset|aer|bus"}[1h])
          ) < 3600
          unless on (node, resource, device, check) fastdp_device_fault
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.node }} failed the check {{ $labels.check }}, and recovered"
      - alert: GpuFlapping
        expr: increase(fastdp_health_transitions_total{to="unhealthy"}[1h]) > 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.node }} keeps failing"
      - alert: GpuQuarantined
        expr: max by (node, device, address) (fastdp_heal_state{state="quarantined"})
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.node }} is quarantined: see fastdp status"
      - alert: GpuHealingStopped
        expr: count by (brake) (max by (node, brake) (fastdp_heal_brake_pulled) == 1)
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.brake }} brake has stopped the healing of GPUs"
      - alert: GpuFaultsMayBeMissed
        expr: increase(fastdp_uevent_overflows_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} lost uevents, so a wedged GPU may look healthy"
      - alert: KubeletNotListening
        expr: fastdp_kubelet_listening == 0 and on (instance, resource) fastdp_device_shares
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.node }} cannot hand out {{ $labels.resource }}"
      - alert: PodOverGpuShare
        expr: avg_over_time(fastdp_container_over_share[15m]) > 0.9
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} is over its {{ $labels.of }} share"
      - alert: FastdpConfigRefused
        expr: fastdp_config_refused == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "fastdp on {{ $labels.node }} has refused an edit of its config"
      - alert: FastdpNotice
        expr: max by (node, reason) (fastdp_notices{reason!~"CheckSettings|HealingStopped|TooFewGpus"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "fastdp on {{ $labels.node }} reports {{ $labels.reason }}: see fastdp status"
      # A pod that is gone leaves no target. kube-state-metrics says whether its node went too.
      - alert: FastdpDown
        expr: |-
          max by (node) (up{job=~".*fastdp.*"}) == 0
          or (
            max by (node) (max_over_time(up{job=~".*fastdp.*"}[1d]))
            unless on (node) up{job=~".*fastdp.*"}
            and on (node) kube_node_info
          )
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "fastdp on {{ $labels.node }} does not answer"
      - alert: FastdpAbsent
        expr: absent(up{job=~".*fastdp.*"})
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Prometheus scrapes no fastdp"
