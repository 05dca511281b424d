groups:
  - name: berth
    rules:
      - alert: BerthNodeUnreachable
        expr: max by (node) (berth_node_up) == 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: 'No controller reaches the agent on {{ $labels.node }}.'}
      - alert: BerthScrapeFailing
        expr: up{job=~".*berth.*"} == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: '{{ $labels.instance }} gives no metrics.'}
      - alert: BerthPoolUnavailable
        expr: berth_pool_up == 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: 'The pool {{ $labels.pool }} on {{ $labels.node }} cannot be used.'}
      - alert: BerthDiskMissing
        expr: berth_pool_missing_disks > 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: 'The pool {{ $labels.pool }} on {{ $labels.node }} lacks a disk.'}
      - alert: BerthDiskWornOut
        expr: berth_disk_life_used_percent >= 90
        for: 15m
        labels: {severity: warning}
        annotations: {summary: 'The disk {{ $labels.serial }} on {{ $labels.node }} has used {{ $value }}% of its rated life.'}
      - alert: BerthDiskFailing
        expr: berth_disk_critical_warning > 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: 'The disk {{ $labels.serial }} on {{ $labels.node }} reports a critical warning. Run berth doctor.'}
      - alert: BerthPoolNearlyFull
        expr: max by (node, pool) (berth_pool_available_bytes{provisioning="thick"}) / max by (node, pool) (berth_pool_size_bytes) < 0.1
        for: 15m
        labels: {severity: warning}
        annotations: {summary: 'The pool {{ $labels.pool }} on {{ $labels.node }} has under a tenth left.'}
      - alert: BerthVolumeAbnormal
        expr: berth_volume_abnormal == 1
        for: 5m
        labels: {severity: critical}
        annotations: {summary: 'The volume {{ $labels.id }} on {{ $labels.node }} has a problem.'}
      - alert: BerthSnapshotAbnormal
        expr: berth_snapshot_abnormal == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: 'The snapshot {{ $labels.id }} on {{ $labels.node }} cannot be restored.'}
      - alert: BerthBackupOverdue
        expr: (time() - berth_volume_backup_due_timestamp_seconds) / berth_volume_backup_interval_seconds > 1
        for: 15m
        labels: {severity: critical}
        annotations: {summary: 'The volume {{ $labels.id }} of {{ $labels.claim_namespace }}/{{ $labels.claim }} has missed a backup.'}
      - alert: BerthFilesystemRepaired
        expr: time() - berth_volume_repair_timestamp_seconds < 3600
        labels: {severity: warning}
        annotations: {summary: 'The filesystem of the volume {{ $labels.id }} on {{ $labels.node }} was repaired.'}
      - alert: BerthVolumeNearlyFull
        expr: berth_volume_used_bytes / berth_volume_size_bytes > 0.85
        for: 15m
        labels: {severity: warning}
        annotations: {summary: 'The volume of {{ $labels.claim_namespace }}/{{ $labels.claim }} is nearly full.'}
      - alert: BerthGrowthStopped
        expr: berth_volume_growth_stopped == 1
        for: 5m
        labels: {severity: critical}
        annotations: {summary: 'The volume of {{ $labels.claim_namespace }}/{{ $labels.claim }} is past growAt, and its cap or its pool stops it.'}
      - alert: BerthCallsFailing
        expr: sum by (method) (rate(berth_call_duration_seconds_count{code=~"Internal|Unavailable"}[10m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations: {summary: '{{ $labels.method }} keeps failing.'}
      - alert: BerthTransfersFailing
        expr: sum(increase(berth_transfer_failures_total[30m])) > 5
        labels: {severity: warning}
        annotations: {summary: 'Transfers between nodes keep breaking off.'}
      - alert: BerthVolumeReplaced
        expr: sum(increase(berth_volume_arrivals_total{outcome="replaced"}[1h])) > 0
        labels: {severity: warning}
        annotations: {summary: 'A volume has lost its node and is now empty.'}
      - alert: BerthStandbyPromoted
        expr: sum(increase(berth_volume_arrivals_total{outcome="promoted"}[1h])) > 0
        labels: {severity: warning}
        annotations: {summary: 'A volume has lost its node and its last writes. Its claim has an event with the time.'}
      - alert: BerthStandbyBehind
        expr: min by (id, claim_namespace, claim) (berth_standby_behind) * on (id) group_left (node) topk by (id) (1, berth_standby_age_seconds) > 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: 'The standby of {{ $labels.claim_namespace }}/{{ $labels.claim }} on {{ $labels.node }} is {{ $value | humanizeDuration }} behind.'}
      - alert: BerthStandbyMissing
        expr: min by (id, claim_namespace, claim) ((berth_standby_behind unless on (id) berth_standby_age_seconds) or 0 * berth_standby_behind) == 1
        for: 5m
        labels: {severity: critical}
        annotations: {summary: '{{ $labels.claim_namespace }}/{{ $labels.claim }} asks for a standby, and has none.'}
      - alert: BerthCertificateExpiring
        expr: berth_certificate_expiring == 1
        for: 15m
        labels: {severity: critical}
        annotations: {summary: '{{ $labels.node }} has no certificate, or one that should have been renewed. Run berth doctor.'}
      - alert: BerthCertificateShared
        expr: max(berth_certificate_shared) == 1
        for: 1h
        labels: {severity: warning}
        annotations: {summary: 'Nodes still share a certificate, so a stolen one can speak for any other. Run berth doctor.'}
      - alert: BerthVolumeConflict
        expr: max(berth_volume_conflicts) > 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: 'Several nodes have the same volume. Run berth doctor.'}
      - alert: BerthSweepHalted
        expr: max(berth_sweep_halted) == 1
        labels: {severity: critical}
        annotations: {summary: 'Too many volumes look orphaned. Kubernetes may have lost objects.'}
      - alert: BerthOrphansFound
        expr: max(berth_sweep_orphans) > 0
        for: 2h
        labels: {severity: info}
        annotations: {summary: 'Some volumes have no PersistentVolume.'}
