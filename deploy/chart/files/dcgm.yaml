# Prometheus rules that record the telemetry of every vendor's GPUs under dcgm-exporter's names.
# They expect a `node` label from the scrape.
groups:
  - name: fastdp-dcgm
    rules:
      - record: fastdp:dcgm_gpu
        expr: |-
          max by (job, instance, node, address, device, gpu, UUID, modelName, pci_bus_id, hostname, Hostname) (
            label_replace(label_replace(label_replace(label_replace(label_replace(label_replace(
              fastdp_gpu_info,
              "gpu", "$1", "index", "(.*)"),
              "UUID", "$1", "uuid", "(.*)"),
              "modelName", "$1", "model", "(.*)"),
              "pci_bus_id", "0000$1", "address", "(.*)"),
              "hostname", "$1", "node", "(.*)"),
              "Hostname", "$1", "node", "(.*)")
          )
      # A shared GPU names no pod. With a series for each, a sum of power would count it twice.
      - record: fastdp:dcgm_labels
        expr: |-
          fastdp:dcgm_gpu * on (instance, address) group_left (namespace, pod, container) (
            fastdp_gpu_holder and on (instance, address) count by (instance, address) (fastdp_gpu_holder) == 1
          )
          or on (instance, address) fastdp:dcgm_gpu
      - record: DCGM_FI_DEV_GPU_UTIL
        expr: 100 * fastdp_gpu_utilization_ratio * on (instance, address) group_right () fastdp:dcgm_labels
      - record: DCGM_FI_DEV_MEM_COPY_UTIL
        expr: 100 * fastdp_gpu_engine_utilization_ratio{engine="memory"} * on (instance, address) group_right () fastdp:dcgm_labels
      - record: DCGM_FI_DEV_ENC_UTIL
        expr: 100 * fastdp_gpu_engine_utilization_ratio{engine="encoder"} * on (instance, address) group_right () fastdp:dcgm_labels
      - record: DCGM_FI_DEV_DEC_UTIL
        expr: 100 * fastdp_gpu_engine_utilization_ratio{engine="decoder"} * on (instance, address) group_right () fastdp:dcgm_labels
      - record: DCGM_FI_DEV_FB_USED
        expr: fastdp_gpu_memory_used_bytes / 1048576 * on (instance, address) group_right () fastdp:dcgm_labels
      - record: DCGM_FI_DEV_FB_FREE
        expr: (fastdp_gpu_memory_total_bytes - fastdp_gpu_memory_used_bytes) / 1048576 * on (instance, address) group_right () fastdp:dcgm_labels
      - record: DCGM_FI_DEV_GPU_TEMP
        expr: fastdp_gpu_temperature_celsius{sensor="gpu"} * on (instance, address) group_right () fastdp:dcgm_labels
      - record: DCGM_FI_DEV_MEMORY_TEMP
        expr: fastdp_gpu_temperature_celsius{sensor="memory"} * on (instance, address) group_right () fastdp:dcgm_labels
      - record: DCGM_FI_DEV_POWER_USAGE
        expr: fastdp_gpu_power_watts * on (instance, address) group_right () fastdp:dcgm_labels
      - record: DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION
        expr: 1000 * fastdp_gpu_energy_joules_total * on (instance, address) group_right () fastdp:dcgm_labels
      - record: DCGM_FI_DEV_SM_CLOCK
        expr: fastdp_gpu_clock_hertz{clock="graphics"} / 1e6 * on (instance, address) group_right () fastdp:dcgm_labels
      - record: DCGM_FI_DEV_MEM_CLOCK
        expr: fastdp_gpu_clock_hertz{clock="memory"} / 1e6 * on (instance, address) group_right () fastdp:dcgm_labels
      - record: DCGM_FI_DEV_ECC_SBE_VOL_TOTAL
        expr: fastdp_gpu_memory_errors_total{type="corrected"} * on (instance, address) group_right () fastdp:dcgm_labels
      - record: DCGM_FI_DEV_ECC_DBE_VOL_TOTAL
        expr: fastdp_gpu_memory_errors_total{type="uncorrected"} * on (instance, address) group_right () fastdp:dcgm_labels
