# Example Prometheus rules. They expect a `node` label from the scrape config.
groups:
  - name: fastdp
    rules:
      - alert: GpuUnhealthy
        expr: fastdp_device_fault{check!="cordon"} == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.node }}: {{ $labels.reason }}"
      - alert: GpuFlapping
        expr: increase(fastdp_health_transitions_total{to="unhealthy"}[1h]) > 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.node }} keeps failing"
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
