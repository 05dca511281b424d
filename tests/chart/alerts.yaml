# For promtool. In each case all is well for an hour, and then the alert's cause begins.
rule_files: [../../deploy/chart/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'berth_node_up{node="a"}', values: 1x60 0x200}
    alert_rule_test:
      - {alertname: BerthNodeUnreachable, eval_time: 55m}
      - alertname: BerthNodeUnreachable
        eval_time: 100m
        exp_alerts:
          - exp_labels: {node: "a", severity: warning}
            exp_annotations: {summary: 'No controller reaches the agent on a.'}
  - interval: 1m
    input_series:
      - {series: 'up{job="berth",instance="a:9811"}', values: 1x60 0x200}
    alert_rule_test:
      - {alertname: BerthScrapeFailing, eval_time: 55m}
      - alertname: BerthScrapeFailing
        eval_time: 100m
        exp_alerts:
          - exp_labels: {job: "berth", instance: "a:9811", severity: warning}
            exp_annotations: {summary: 'a:9811 gives no metrics.'}
  - interval: 1m
    input_series:
      - {series: 'berth_pool_up{node="a",pool="default"}', values: 1x60 0x200}
    alert_rule_test:
      - {alertname: BerthPoolUnavailable, eval_time: 55m}
      - alertname: BerthPoolUnavailable
        eval_time: 100m
        exp_alerts:
          - exp_labels: {node: "a", pool: "default", severity: critical}
            exp_annotations: {summary: 'The pool default on a cannot be used.'}
  - interval: 1m
    input_series:
      - {series: 'berth_pool_missing_disks{node="a",pool="default"}', values: 0x60 1x200}
    alert_rule_test:
      - {alertname: BerthDiskMissing, eval_time: 55m}
      - alertname: BerthDiskMissing
        eval_time: 100m
        exp_alerts:
          - exp_labels: {node: "a", pool: "default", severity: critical}
            exp_annotations: {summary: 'The pool default on a lacks a disk.'}
  - interval: 1m
    input_series:
      - {series: 'berth_disk_life_used_percent{node="a",pool="default",disk="/dev/nvme0n1",serial="S1"}', values: 89x60 90x200}
    alert_rule_test:
      - {alertname: BerthDiskWornOut, eval_time: 55m}
      - alertname: BerthDiskWornOut
        eval_time: 100m
        exp_alerts:
          - exp_labels: {node: "a", pool: "default", disk: "/dev/nvme0n1", serial: "S1", severity: warning}
            exp_annotations: {summary: 'The disk S1 on a has used 90% of its rated life.'}
  - interval: 1m
    input_series:
      - {series: 'berth_disk_critical_warning{node="a",pool="default",disk="/dev/nvme0n1",serial="S1"}', values: 0x60 4x200}
    alert_rule_test:
      - {alertname: BerthDiskFailing, eval_time: 55m}
      - alertname: BerthDiskFailing
        eval_time: 100m
        exp_alerts:
          - exp_labels: {node: "a", pool: "default", disk: "/dev/nvme0n1", serial: "S1", severity: critical}
            exp_annotations: {summary: 'The disk S1 on a reports a critical warning. Run berth doctor.'}
  - interval: 1m
    input_series:
      - {series: 'berth_pool_available_bytes{node="a",pool="default",provisioning="thick"}', values: 11x60 9x200}
      - {series: 'berth_pool_size_bytes{node="a",pool="default"}', values: 100x260}
    alert_rule_test:
      - {alertname: BerthPoolNearlyFull, eval_time: 55m}
      - alertname: BerthPoolNearlyFull
        eval_time: 100m
        exp_alerts:
          - exp_labels: {node: "a", pool: "default", severity: warning}
            exp_annotations: {summary: 'The pool default on a has under a tenth left.'}
  - interval: 1m
    input_series:
      - {series: 'berth_volume_abnormal{node="a",pool="default",volume="db",id="v-1",claim_namespace="shop",claim="db-0"}', values: 0x60 1x200}
    alert_rule_test:
      - {alertname: BerthVolumeAbnormal, eval_time: 55m}
      - alertname: BerthVolumeAbnormal
        eval_time: 100m
        exp_alerts:
          - exp_labels: {node: "a", pool: "default", volume: "db", id: "v-1", claim_namespace: "shop", claim: "db-0", severity: critical}
            exp_annotations: {summary: 'The volume v-1 on a has a problem.'}
  - interval: 1m
    input_series:
      - {series: 'berth_snapshot_abnormal{node="a",pool="default",volume="db",id="s-1",claim_namespace="shop",claim="db-0"}', values: _x60 1x200}
    alert_rule_test:
      - {alertname: BerthSnapshotAbnormal, eval_time: 55m}
      - alertname: BerthSnapshotAbnormal
        eval_time: 100m
        exp_alerts:
          - exp_labels: {node: "a", pool: "default", volume: "db", id: "s-1", claim_namespace: "shop", claim: "db-0", severity: warning}
            exp_annotations: {summary: 'The snapshot s-1 on a cannot be restored.'}
  - interval: 1m
    input_series:
      - {series: 'berth_volume_backup_due_timestamp_seconds{node="a",pool="default",volume="db",id="v-1",claim_namespace="shop",claim="db-0"}', values: 600x260}
      - {series: 'berth_volume_backup_interval_seconds{node="a",pool="default",volume="db",id="v-1",claim_namespace="shop",claim="db-0"}', values: 3600x260}
    alert_rule_test:
      - {alertname: BerthBackupOverdue, eval_time: 55m}
      - alertname: BerthBackupOverdue
        eval_time: 100m
        exp_alerts:
          - exp_labels: {node: "a", pool: "default", volume: "db", id: "v-1", claim_namespace: "shop", claim: "db-0", severity: critical}
            exp_annotations: {summary: 'The volume v-1 of shop/db-0 has missed a backup.'}
  - interval: 1m
    input_series:
      - {series: 'berth_volume_repair_timestamp_seconds{node="a",pool="default",volume="db",id="v-1",claim_namespace="shop",claim="db-0"}', values: _x60 3600x200}
    alert_rule_test:
      - {alertname: BerthFilesystemRepaired, eval_time: 55m}
      - alertname: BerthFilesystemRepaired
        eval_time: 100m
        exp_alerts:
          - exp_labels: {node: "a", pool: "default", volume: "db", id: "v-1", claim_namespace: "shop", claim: "db-0", severity: warning}
            exp_annotations: {summary: 'The filesystem of the volume v-1 on a was repaired.'}
  - interval: 1m
    input_series:
      - {series: 'berth_volume_used_bytes{node="a",pool="default",volume="db",id="v-1",claim_namespace="shop",claim="db-0"}', values: 85x60 86x200}
      - {series: 'berth_volume_size_bytes{node="a",pool="default",volume="db",id="v-1",claim_namespace="shop",claim="db-0"}', values: 100x260}
    alert_rule_test:
      - {alertname: BerthVolumeNearlyFull, eval_time: 55m}
      - alertname: BerthVolumeNearlyFull
        eval_time: 100m
        exp_alerts:
          - exp_labels: {node: "a", pool: "default", volume: "db", id: "v-1", claim_namespace: "shop", claim: "db-0", severity: warning}
            exp_annotations: {summary: 'The volume of shop/db-0 is nearly full.'}
  - interval: 1m
    input_series:
      - {series: 'berth_volume_growth_stopped{node="a",pool="default",volume="db",id="v-1",claim_namespace="shop",claim="db-0"}', values: 0x60 1x200}
    alert_rule_test:
      - {alertname: BerthGrowthStopped, eval_time: 55m}
      - alertname: BerthGrowthStopped
        eval_time: 100m
        exp_alerts:
          - exp_labels: {node: "a", pool: "default", volume: "db", id: "v-1", claim_namespace: "shop", claim: "db-0", severity: critical}
            exp_annotations: {summary: 'The volume of shop/db-0 is past growAt, and its cap or its pool stops it.'}
  - interval: 1m
    input_series:
      - {series: 'berth_call_duration_seconds_count{method="CreateVolume",code="Unavailable"}', values: 1x60 2+1x200}
      - {series: 'berth_call_duration_seconds_count{method="DeleteVolume",code="Ok"}', values: 0+1x260}
    alert_rule_test:
      - {alertname: BerthCallsFailing, eval_time: 55m}
      - alertname: BerthCallsFailing
        eval_time: 100m
        exp_alerts:
          - exp_labels: {method: "CreateVolume", severity: warning}
            exp_annotations: {summary: 'CreateVolume keeps failing.'}
  - interval: 1m
    input_series:
      - {series: 'berth_transfer_failures_total{direction="sent"}', values: 0x60 1+1x200}
    alert_rule_test:
      - {alertname: BerthTransfersFailing, eval_time: 55m}
      - alertname: BerthTransfersFailing
        eval_time: 100m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: 'Transfers between nodes keep breaking off.'}
  - interval: 1m
    input_series:
      - {series: 'berth_volume_arrivals_total{outcome="replaced"}', values: 0x60 1x200}
    alert_rule_test:
      - {alertname: BerthVolumeReplaced, eval_time: 55m}
      - alertname: BerthVolumeReplaced
        eval_time: 100m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: 'A volume has lost its node and is now empty.'}
  - interval: 1m
    input_series:
      - {series: 'berth_volume_arrivals_total{outcome="promoted"}', values: 0x60 1x200}
    alert_rule_test:
      - {alertname: BerthStandbyPromoted, eval_time: 55m}
      - alertname: BerthStandbyPromoted
        eval_time: 100m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: 'A volume has lost its node and its last writes. Its claim has an event with the time.'}
  - interval: 1m
    input_series:
      - {series: 'berth_standby_behind{node="a",pool="default",volume="db",id="v-1",claim_namespace="shop",claim="db-0"}', values: 0x60 1x200}
      - {series: 'berth_standby_age_seconds{node="b",pool="default",volume="db",id="v-1",claim_namespace="shop",claim="db-0"}', values: 20x60 600x200}
    alert_rule_test:
      - {alertname: BerthStandbyBehind, eval_time: 55m}
      - alertname: BerthStandbyBehind
        eval_time: 100m
        exp_alerts:
          - exp_labels: {id: "v-1", claim_namespace: "shop", claim: "db-0", node: "b", severity: critical}
            exp_annotations: {summary: 'The standby of shop/db-0 on b is 10m 0s behind.'}
  - interval: 1m
    input_series:
      - {series: 'berth_standby_behind{node="a",pool="default",volume="db",id="v-1",claim_namespace="shop",claim="db-0"}', values: 0x60 1x200}
      - {series: 'berth_standby_age_seconds{node="b",pool="default",volume="db",id="v-1",claim_namespace="shop",claim="db-0"}', values: 20x60 stale}
    alert_rule_test:
      - {alertname: BerthStandbyMissing, eval_time: 55m}
      - alertname: BerthStandbyMissing
        eval_time: 100m
        exp_alerts:
          - exp_labels: {id: "v-1", claim_namespace: "shop", claim: "db-0", severity: critical}
            exp_annotations: {summary: 'shop/db-0 asks for a standby, and has none.'}
  - interval: 1m
    input_series:
      - {series: 'berth_certificate_expiring{node="a"}', values: 0x60 1x200}
    alert_rule_test:
      - {alertname: BerthCertificateExpiring, eval_time: 55m}
      - alertname: BerthCertificateExpiring
        eval_time: 100m
        exp_alerts:
          - exp_labels: {node: "a", severity: critical}
            exp_annotations: {summary: 'a has no certificate, or one that should have been renewed. Run berth doctor.'}
  - interval: 1m
    input_series:
      - {series: 'berth_certificate_shared{node="a"}', values: 0x60 1x200}
    alert_rule_test:
      - {alertname: BerthCertificateShared, eval_time: 55m}
      - alertname: BerthCertificateShared
        eval_time: 125m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: 'Nodes still share a certificate, so a stolen one can speak for any other. Run berth doctor.'}
  - interval: 1m
    input_series:
      - {series: 'berth_volume_conflicts', values: 0x60 1x200}
    alert_rule_test:
      - {alertname: BerthVolumeConflict, eval_time: 55m}
      - alertname: BerthVolumeConflict
        eval_time: 100m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: 'Several nodes have the same volume. Run berth doctor.'}
  - interval: 1m
    input_series:
      - {series: 'berth_sweep_halted', values: 0x60 1x200}
    alert_rule_test:
      - {alertname: BerthSweepHalted, eval_time: 55m}
      - alertname: BerthSweepHalted
        eval_time: 100m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: 'Too many volumes look orphaned. Kubernetes may have lost objects.'}
  - interval: 1m
    input_series:
      - {series: 'berth_sweep_orphans', values: 0x60 1x200}
    alert_rule_test:
      - {alertname: BerthOrphansFound, eval_time: 55m}
      - alertname: BerthOrphansFound
        eval_time: 190m
        exp_alerts:
          - exp_labels: {severity: info}
            exp_annotations: {summary: 'Some volumes have no PersistentVolume.'}
