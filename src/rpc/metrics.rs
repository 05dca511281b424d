//! The metrics that are read off a node or a cluster at each scrape.

use std::{
    fmt,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use prometheus_client::{collector::Collector, encoding::DescriptorEncoder, metrics::MetricType};

use super::{certificate, reply};
use crate::{
    cluster::{Cluster, Credentials, Directory, VolumeReport},
    kubernetes::standby_age,
    linux::{Counters, nvme::Wear},
    node::{Checkup, Node, PoolReport, Reading, Summary, Traffic},
    proto::berth,
    store::Stores,
    volume::{IdType, LimitKind, Location, PoolName, Volume, VolumeId, VolumeName},
};

type Labels = Vec<(&'static str, String)>;

/// One metric with a sample for each of `samples`.
fn emit(
    encoder: &mut DescriptorEncoder,
    kind: MetricType,
    (name, help): (&str, &str),
    samples: impl Iterator<Item = (Labels, u64)>,
) -> fmt::Result {
    let mut metric = encoder.encode_descriptor(name, help, None, kind)?;
    for (labels, value) in samples {
        let mut sample = metric.encode_family(&labels)?;
        match kind {
            MetricType::Counter => sample.encode_counter::<Labels, _, u64>(&value, None)?,
            _ => sample.encode_gauge(&i64::try_from(value).unwrap_or(i64::MAX))?,
        }
    }
    Ok(())
}

fn with(mut labels: Labels, key: &'static str, value: &str) -> Labels {
    labels.push((key, value.into()));
    labels
}

fn named(node: &Location, pool: &PoolName, name: &str, claim: &str, id: VolumeId) -> Labels {
    let (namespace, claim) = claim.split_once('/').unwrap_or_default();
    let all = [
        ("node", node.as_str()),
        ("pool", pool.as_str()),
        ("volume", name),
        ("claim_namespace", namespace),
        ("claim", claim),
    ];
    with(all.map(|(key, value)| (key, value.into())).into(), "id", &id.to_string())
}

fn labels_of(volume: &Volume) -> Labels {
    named(&volume.node, &volume.pool, volume.name.as_str(), volume.claim.as_deref().unwrap_or_default(), volume.id)
}

/// A damaged record has no name or claim to give.
fn labels_of_any(summary: &Summary) -> Labels {
    let bare =
        || vec![("node", summary.node.to_string()), ("pool", summary.pool.to_string()), ("id", summary.id.to_string())];
    summary.record.as_deref().map_or_else(bare, labels_of)
}

/// It blocks.
pub struct NodeMetrics(pub Arc<Node>);

impl NodeMetrics {
    fn pools(&self, encoder: &mut DescriptorEncoder, reports: Vec<PoolReport>) -> fmt::Result {
        let pools: Vec<_> = reports.into_iter().map(|report| reply::pool(&self.0.location, report)).collect();
        let labels = |pool: &berth::Pool| vec![("node", pool.node.clone()), ("pool", pool.name.clone())];
        let readable = || pools.iter().filter(|pool| pool.problem.is_empty());
        emit(
            encoder,
            MetricType::Gauge,
            ("pool_up", "1 while the pool can be used"),
            pools.iter().map(|pool| (labels(pool), pool.problem.is_empty().into())),
        )?;
        let mut gauge = |name, help, value: fn(&berth::Pool) -> u64| {
            emit(encoder, MetricType::Gauge, (name, help), readable().map(|pool| (labels(pool), value(pool))))
        };
        gauge("pool_size_bytes", "The pool's size", |pool| pool.size_bytes)?;
        gauge("pool_provisioned_bytes", "The sizes of its volumes, snapshots and trash", |pool| {
            pool.provisioned_bytes
        })?;
        gauge("pool_trash_bytes", "The sizes of its trash", |pool| pool.trash_bytes)?;
        gauge("pool_unclean_bytes", "Free space that is still to be wiped", |pool| pool.unclean_bytes)?;
        gauge("pool_missing_disks", "Its disks that are away", |pool| pool.missing_disks)?;
        gauge("pool_volumes", "Its volumes", |pool| pool.volumes)?;
        gauge("pool_snapshots", "Its snapshots", |pool| pool.snapshots)?;
        let both = |pool| [("thick", pool), ("thin", pool)];
        let available = readable().flat_map(both).map(|(kind, pool)| {
            (
                with(labels(pool), "provisioning", kind),
                if kind == "thick" { pool.available_thick_bytes } else { pool.available_thin_bytes },
            )
        });
        emit(encoder, MetricType::Gauge, ("pool_available_bytes", "The largest new volume"), available)
    }
}

fn volume_gauges(encoder: &mut DescriptorEncoder, all: &[Reading]) -> fmt::Result {
    let mut gauge = |about, value: fn(&Reading) -> Option<u64>| {
        let samples = all.iter().filter_map(|reading| Some((labels_of_any(&reading.summary), value(reading)?)));
        emit(encoder, MetricType::Gauge, about, samples)
    };
    gauge(("volume_encrypted", "1 if it is encrypted"), |it| Some(it.summary.record.as_ref()?.is_encrypted().into()))?;
    gauge(("volume_size_bytes", "The volume's size"), |it| Some(it.summary.size.0))?;
    gauge(("volume_allocated_bytes", "What it takes on the disk"), |it| Some(it.allocated.0))?;
    gauge(("volume_used_bytes", "What its mounted filesystem holds"), |it| Some(it.fullness?.used.0))?;
    gauge(("volume_growth_stopped", "1 while it is past growAt, and its cap or its pool stops it"), |it| {
        it.summary.record.as_ref()?.settings.growth.is_on().then_some(it.growth_stop.is_some().into())
    })?;
    gauge(("volume_abnormal", "1 while it has a problem"), |it| Some(it.summary.problem.is_some().into()))?;
    gauge(("volume_repair_timestamp_seconds", "When its filesystem was last repaired"), |it| {
        Some(it.summary.record.as_ref()?.filesystem.last_repair.as_ref()?.unix_seconds)
    })?;
    gauge(("volume_pending_growth_bytes", "What its filesystem has yet to grow by"), |it| {
        it.summary.record.as_ref()?.pending_growth().map(|bytes| bytes.0)
    })?;
    gauge(("volume_last_backup_timestamp_seconds", "The time of its newest backup that is whole"), |it| {
        Some(it.summary.record.as_ref()?.last_backup.as_ref()?.unix_nanos / 1_000_000_000)
    })?;
    gauge(("volume_backup_due_timestamp_seconds", "When its schedule wants the next backup"), |it| {
        Some(it.summary.record.as_ref().filter(|it| it.state().is_ready())?.backup_due_unix_nanos()? / 1_000_000_000)
    })?;
    gauge(("volume_backup_interval_seconds", "Its backupEvery"), |it| {
        Some(it.summary.record.as_ref()?.settings.backups.every_seconds).filter(|every| *every > 0)
    })?;
    gauge(("volume_backup_remaining_bytes", "The part of it that a running backup has yet to pass"), |it| {
        it.summary.backups.as_ref()?.running.as_ref().map(|(_, done, total)| total.minus(*done).0)
    })?;
    for (name, kinds) in [
        ("volume_limit_iops", [LimitKind::ReadIops, LimitKind::WriteIops]),
        ("volume_limit_bytes_per_second", [LimitKind::ReadThroughput, LimitKind::WriteThroughput]),
    ] {
        let records = all.iter().filter_map(|reading| reading.summary.record.as_deref());
        let samples =
            records.flat_map(|it| directed(it, kinds.map(|kind| it.settings.limits.get(kind).map(u64::from))));
        emit(encoder, MetricType::Gauge, (name, "Absent if unlimited"), samples)?;
    }
    Ok(())
}

fn wear_metrics(encoder: &mut DescriptorEncoder, node: &Location, all: &[(PoolName, Wear)]) -> fmt::Result {
    let labels = |pool: &PoolName, wear: &Wear| {
        let (disk, serial) = (wear.disk.display().to_string(), wear.serial.clone());
        vec![("node", node.to_string()), ("pool", pool.to_string()), ("disk", disk), ("serial", serial)]
    };
    let mut metric = |kind, about, value: fn(&Wear) -> u64| {
        emit(encoder, kind, about, all.iter().map(|(pool, wear)| (labels(pool, wear), value(wear))))
    };
    metric(MetricType::Gauge, ("disk_life_used_percent", "Of an NVMe disk's rated life"), |it| it.used_percent.into())?;
    metric(MetricType::Gauge, ("disk_spare_percent", "Its spare blocks that are left"), |it| it.spare_percent.into())?;
    metric(MetricType::Gauge, ("disk_critical_warning", "The bits of its own warning, or 0"), |it| {
        it.critical_warning.into()
    })?;
    metric(MetricType::Counter, ("disk_written_bytes", "In all its life"), |it| it.written_bytes)?;
    metric(MetricType::Counter, ("disk_media_errors", "Data that it could not recover"), |it| it.media_errors)
}

fn store_counters(encoder: &mut DescriptorEncoder, stores: &Stores) -> fmt::Result {
    let all = || stores.iter().map(|store| (vec![("store", store.spec.name.to_string())], store.meters()));
    let bytes = all().flat_map(|(labels, it)| {
        [("sent", &it.sent_bytes), ("received", &it.received_bytes)]
            .map(|(direction, count)| (with(labels.clone(), "direction", direction), count.load(Relaxed)))
    });
    emit(encoder, MetricType::Counter, ("store_bytes", "Objects to and from the store"), bytes)?;
    let failures = all().map(|(labels, it)| (labels, it.failures.load(Relaxed)));
    emit(encoder, MetricType::Counter, ("store_failures", "Requests that failed after their retries"), failures)
}

fn traffic_counters(encoder: &mut DescriptorEncoder, attached: &[Traffic]) -> fmt::Result {
    let mut counter = |about, values: fn(&Counters) -> [u64; 2]| {
        let samples = attached.iter().flat_map(|it| directed(&it.volume, values(&it.counters).map(Some)));
        emit(encoder, MetricType::Counter, about, samples)
    };
    counter(("volume_io_operations", "Requests on its device"), |it| [it.reads, it.writes])?;
    counter(("volume_io_bytes", "Data through its device"), |it| [it.read_bytes, it.written_bytes])
}

/// `values` are for reads, and for writes.
fn directed(volume: &Volume, values: [Option<u64>; 2]) -> impl Iterator<Item = (Labels, u64)> {
    let sample = |(direction, value): (_, Option<u64>)| Some((with(labels_of(volume), "direction", direction), value?));
    ["read", "write"].into_iter().zip(values).filter_map(sample)
}

impl Collector for NodeMetrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let Checkup { pools, volumes, copies, wear, unfinished } = self.0.checkup();
        self.pools(&mut encoder, pools)?;
        volume_gauges(&mut encoder, &volumes)?;
        wear_metrics(&mut encoder, &self.0.location, &wear)?;
        let snapshots = copies.iter().map(|it| &it.summary);
        let snapshots = snapshots.filter(|it| it.id.id_type() == IdType::Snapshot && it.problem.is_some());
        let about = ("snapshot_abnormal", "1 for each snapshot that has a problem");
        emit(&mut encoder, MetricType::Gauge, about, snapshots.map(|it| (labels_of_any(it), 1)))?;
        let left = unfinished.iter().filter_map(|it| Some((labels_of(it), it.state().progress()?)));
        let about = (
            "copy_remaining_bytes",
            "The part of its source that an unfinished snapshot, clone, move or standby has yet to pass",
        );
        emit(&mut encoder, MetricType::Gauge, about, left.map(|(labels, it)| (labels, it.total.minus(it.done).0)))?;
        store_counters(&mut encoder, &self.0.backups.stores)?;
        traffic_counters(&mut encoder, &self.0.traffic().unwrap_or_default())
    }
}

/// With the name of the node, or `controller`.
pub struct CertificateMetrics(pub String, pub Arc<Credentials>);

impl Collector for CertificateMetrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let mut gauge = |about, value: u64| {
            emit(&mut encoder, MetricType::Gauge, about, [(vec![("node", self.0.clone())], value)].into_iter())
        };
        let in_use = certificate::in_use(&self.1);
        let left = in_use.as_ref().map_or(0, |it| it.time_left().as_secs());
        gauge(("certificate_remaining_seconds", "Until its certificate expires"), left)?;
        let is_expiring = in_use.is_none_or(|it| it.expires_soon());
        gauge(
            ("certificate_expiring", "1 while it has none, or one that should have been renewed"),
            is_expiring.into(),
        )?;
        gauge(
            ("certificate_shared", "1 while an agent has the one that all nodes share"),
            certificate::is_shared(&self.1).into(),
        )
    }
}

impl fmt::Debug for CertificateMetrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("CertificateMetrics")
    }
}

pub struct ClusterMetrics(pub Arc<Cluster>);

impl Collector for ClusterMetrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let nodes = self.0.reach().into_iter().map(|(node, link)| (vec![("node", node)], link.is_ok().into()));
        emit(&mut encoder, MetricType::Gauge, ("node_up", "1 while the controller reaches the node's agent"), nodes)?;
        let conflicts = [(Vec::new(), self.0.directory().conflicts().len() as u64)];
        emit(
            &mut encoder,
            MetricType::Gauge,
            ("volume_conflicts", "Volumes that several nodes have"),
            conflicts.into_iter(),
        )?;
        standby_gauges(&mut encoder, &self.0.directory())
    }
}

fn standby_gauges(encoder: &mut DescriptorEncoder, directory: &Directory) -> fmt::Result {
    let labels = |it: &VolumeReport| {
        let name = it.name.as_ref().map_or("", VolumeName::as_str);
        named(&it.holder, &it.pool, name, &it.claim, it.id.as_type(IdType::Volume))
    };
    let behind = directory.standby_troubles().map(|(volume, why)| (labels(volume), why.is_some().into()));
    emit(
        encoder,
        MetricType::Gauge,
        ("standby_behind", "1 while a volume's standby is missing or far behind"),
        behind,
    )?;
    let standbys = directory.standby_troubles().filter_map(|(volume, _)| directory.newest_standby(volume));
    let ages = standbys.filter_map(|standby| Some((labels(standby), standby_age(standby)?.as_secs())));
    emit(encoder, MetricType::Gauge, ("standby_age_seconds", "How old the data of a standby is, on its node"), ages)
}

impl fmt::Debug for NodeMetrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("NodeMetrics")
    }
}

impl fmt::Debug for ClusterMetrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ClusterMetrics")
    }
}
