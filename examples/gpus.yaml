# An integrated GPU that four pods share, and an Arc card for one pod at a time.
resources:
  - name: gpu.intel.com/igpu
    drm: {device_ids: [0x9a49]}
    shares: 4
    policy: balanced
  - name: gpu.intel.com/arc
    drm: {addresses: ["0000:03:00.0"]}
    memory: 16Gi
  - name: example.com/test
    dummy: dummy-devices.json
