pools:
  - {name: default, path: /var/lib/berth-e2e-pool, size: 16Gi}
