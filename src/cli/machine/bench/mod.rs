//! `berth bench`: a scratch volume beside what lies under it. Nothing is written outside that volume.

mod load;

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use clap::Args;
use load::{Area, Interrupted, Load};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tonic::Code;

use crate::cli::{
    Outcome,
    client::{Client, Refused, ReportArgs, answer},
    mount,
    output::{Comparison, PoolFigures, Report},
    snapshot,
};
use crate::{
    linux::{
        self,
        image::Image,
        stack::{self, Backing},
    },
    proto::csi,
    volume::{Bytes, IdType, Map, PoolName, parse_duration, parse_quantity},
};

const ROUNDS: usize = 3;
/// The time is cut into this many turns. The loads take 39, the filling up to 10, and the snapshot the rest.
const TURNS: u32 = 60;
const READ: Load =
    Load { name: "4k random read, 1 thread", writes: false, is_flushed: false, length: 4 << 10, threads: 1 };
const WRITE: Load = Load { name: "4k random write, 1 thread", writes: true, ..READ };
const LOADS: [Load; 5] = [
    READ,
    Load { name: "4k random read, 16 threads", threads: 16, ..READ },
    Load { name: "1M random read, 4 threads", length: 1 << 20, threads: 4, ..READ },
    Load { name: "4k random write, 16 threads", threads: 16, ..WRITE },
    Load { name: "4k write + flush, 1 thread", is_flushed: true, ..WRITE },
];
const PAGES: Load = Load { length: 8 << 10, threads: 4, ..WRITE };

#[derive(Args)]
pub struct BenchArgs {
    /// The pool to measure. Its other volumes are slower meanwhile
    #[arg(long, default_value = "default", value_name = "NAME")]
    pool: PoolName,
    /// Of the scratch volume. Its snapshot needs as much again
    #[arg(long, default_value = "1Gi", value_name = "QUANTITY", value_parser = parse_quantity)]
    size: u64,
    /// About how long it takes
    #[arg(long, default_value = "1m", value_name = "DURATION", value_parser = duration)]
    duration: Duration,
    #[command(flatten)]
    report: ReportArgs,
}

fn duration(text: &str) -> Outcome<Duration> {
    let allowed = Duration::from_secs(1)..=Duration::from_secs(3600);
    Ok(Some(parse_duration(text)?).filter(|time| allowed.contains(time)).ok_or("it must be from 1s to 1h")?)
}

struct Bench<'a> {
    client: &'a Client,
    /// Of the volume, and of its snapshot.
    name: String,
    target: PathBuf,
    turn: Duration,
    interrupt: CancellationToken,
}

pub fn run(BenchArgs { pool, size, duration, report }: BenchArgs) -> Outcome {
    let figures = report.connection.run(async |client| {
        if client.node().node_get_info(csi::NodeGetInfoRequest {}).await.is_err() {
            return Err("a pool is measured on its node; give --endpoint the socket of that node's agent".into());
        }
        let name = format!("berth-bench-{:08x}", u32::from_ne_bytes(linux::random()?));
        let bench = Bench {
            client,
            target: client.socket.as_ref().ok_or("run it on the pool's node")?.path().with_file_name(&name),
            name,
            turn: duration / TURNS,
            interrupt: cancelled_by_signals()?,
        };
        // `provide` is never interrupted, so that whatever it makes is there to be removed.
        let figures = async { bench.measure(&pool, bench.provide(&pool, Bytes(size)).await?).await }.await;
        let removed =
            bench.remove().await.map_err(|error| format!("delete the volume and snapshot {}: {error}", bench.name));
        removed.map_err(Into::into).and(figures)
    })?;
    Report::pool_figures(&figures).print(report.output)
}

fn cancelled_by_signals() -> std::io::Result<CancellationToken> {
    let token = CancellationToken::new();
    for kind in [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()] {
        let (mut signal, token) = (signal(kind)?, token.clone());
        tokio::spawn(async move { signal.recv().await.inspect(|()| token.cancel()) });
    }
    Ok(token)
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples.get(samples.len() / 2).copied().unwrap_or_default()
}

impl Bench<'_> {
    /// Returns the time from the create until it is writable.
    async fn provide(&self, pool: &PoolName, size: Bytes) -> Outcome<Duration> {
        let request = csi::CreateVolumeRequest {
            name: self.name.clone(),
            capacity_range: Some(csi::CapacityRange { required_bytes: size.signed().max(1), limit_bytes: 0 }),
            volume_capabilities: vec![mount::capability(None, Vec::new())],
            parameters: Map::from([("pool".into(), pool.to_string())]),
            ..Default::default()
        };
        let start = Instant::now();
        answer(self.client.controller().create_volume(request).await)?;
        mount::mount_at(self.client, &self.name, &self.target, false, Vec::new(), Default::default())
            .await
            .map(|_| start.elapsed())
    }

    async fn measure(&self, pool: &PoolName, writable: Duration) -> Outcome<PoolFigures> {
        let image = Image::open(&self.target, true)?;
        let volume = Area { range: 0..image.length()?, image: image.into(), interrupt: self.interrupt.clone() };
        let volume = volume.fill(self.turn * 10).await?;
        let (baseline, under) = self.under(&volume).await?.unzip();
        let mut loads = Vec::new();
        for load in LOADS {
            let under = under.as_ref().filter(|_| !load.writes || baseline == Some("file"));
            let (mut ours, mut theirs) = (Vec::new(), Vec::new());
            for _ in 0..ROUNDS {
                ours.push(volume.rate(load, self.turn).await?);
                if let Some(under) = under {
                    theirs.push(under.rate(load, self.turn).await?);
                }
            }
            loads.push(Comparison { name: load.name, iops: median(ours), baseline: under.map(|_| median(theirs)) });
        }
        let (snapshot, pause_micros) = match self.beside_snapshot(&volume).await {
            Ok(figures) => figures,
            Err(error) if error.downcast_ref().is_some_and(|Refused(it)| it.code() == Code::FailedPrecondition) => {
                super::warn(format!("no snapshot is measured: {error}"));
                Default::default()
            }
            Err(error) => return Err(error),
        };
        Ok(PoolFigures { pool: pool.to_string(), baseline, writable, loads, snapshot, pause_micros })
    }

    /// The volume's own file, or its own sectors of the disk, which are only read.
    async fn under(&self, volume: &Area) -> Outcome<Option<(&'static str, Area)>> {
        let detail = self.client.detail(&self.name).await?;
        let device = detail.devices.first().and_then(|device| device.path.strip_prefix("/dev/")).unwrap_or_default();
        let id = detail.volume.unwrap_or_default().id;
        Ok(match stack::backing_of(device)? {
            Some(Backing::File(path)) if path.parent().is_some_and(|dir| dir.ends_with(&id)) && path.exists() => {
                Some(("file", Area { image: Image::open(&path, true)?.into(), ..volume.clone() }))
            }
            Some(Backing::Disk(path, range)) => {
                let range = range.start..range.end.min(range.start + volume.range.end);
                Some(("disk", Area { image: Image::open(&path, false)?.into(), range, ..volume.clone() }))
            }
            _ => None,
        })
    }

    async fn beside_snapshot(&self, volume: &Area) -> Outcome<(Vec<Comparison>, Option<u32>)> {
        let rate = async || volume.rate(PAGES, self.turn * 3).await;
        let baseline = Some(rate().await?);
        let take = snapshot::create(self.client, self.name.clone(), &self.name, Map::new());
        let taken = self.interrupt.run_until_cancelled(take).await.ok_or(Interrupted)??;
        let with = Comparison { name: "8k random write after a snapshot", iops: rate().await?, baseline };
        self.remove_snapshot().await?;
        let without = Comparison { name: "the same, once it is deleted", iops: rate().await?, baseline };
        Ok((vec![with, without], taken.volume.and_then(|snapshot| snapshot.pause_micros)))
    }

    async fn id(&self, id_type: IdType) -> Result<Option<String>, Refused> {
        match self.client.detail_of(id_type, &self.name).await {
            Err(Refused(status)) if status.code() == Code::NotFound => Ok(None),
            other => Ok(other?.volume.map(|found| found.id)),
        }
    }

    async fn remove_snapshot(&self) -> Outcome {
        let Some(snapshot_id) = self.id(IdType::Snapshot).await? else { return Ok(()) };
        answer(self.client.controller().delete_snapshot(csi::DeleteSnapshotRequest { snapshot_id }).await)?;
        Ok(())
    }

    async fn remove(&self) -> Outcome {
        let Some(volume_id) = self.id(IdType::Volume).await? else { return Ok(()) };
        // The call comes after any snapshot that is being cut.
        mount::unmount(self.client, &volume_id, None).await?;
        self.remove_snapshot().await?;
        answer(self.client.controller().delete_volume(csi::DeleteVolumeRequest { volume_id }).await)?;
        Ok(())
    }
}
