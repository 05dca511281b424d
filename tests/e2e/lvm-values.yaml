# The emulated node's system disk matches this rule too, and must be left alone.
nodeGroups:
  - name: nvme
    label: kubernetes.io/hostname
    values: [node3]
    pools:
      - name: default
        lvm: berth
        assumeClean: true
        disks: [{model: "QEMU NVMe*", minSize: 1Gi}]
encryption:
  enabled: true
