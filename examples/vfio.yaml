# Every NVIDIA H100 that is bound to vfio-pci, for KubeVirt's virtual machines.
resources:
  - name: nvidia.com/GH100_H100_SXM5_80GB
    vfio: {vendor: nvidia, device_ids: [0x2330]}
# KubeVirt wants a resource for each function that a machine gets. For a card with audio, add:
#  - {name: nvidia.com/RTX_3090, vfio: {device_ids: [0x2204]}}
#  - {name: nvidia.com/RTX_3090_audio, vfio: {device_ids: [0x1aef]}}
# The first gives the IOMMU group, and the variables of both. The second only lets a machine ask for
# the function, so two machines never share a group.
