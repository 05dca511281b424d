//! Agents with no controller. The test gives the orders itself, and so needs no API server and waits for no schedule.

use std::{
    fs,
    ops::{Deref, DerefMut},
    path::{Path, PathBuf},
    sync::Arc,
};

use tokio_stream::wrappers::ReceiverStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::{
    Code, Status,
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity},
};

use super::{
    BERTH, Client, Mounted, RUNTIME, Sandbox, Server, Spec, call, csi, eventually, http_get, new_address,
    own::{self, admin_client::AdminClient, custodian_client::CustodianClient},
    run, text,
};

pub fn credentials(dir: &Path) -> (Certificate, Identity) {
    let [ca, certificate, key] = ["ca.crt", "tls.crt", "tls.key"].map(|name| fs::read(dir.join(name)).unwrap());
    (Certificate::from_pem(ca), Identity::from_pem(certificate, key))
}

/// A channel that trusts the node at `address`, and shows the certificate in `identity`.
pub fn dial_agent(address: &str, tls: &Path, identity: Option<&Path>) -> Channel {
    let config = ClientTlsConfig::new().ca_certificate(credentials(&tls.join("node")).0);
    let config = identity.into_iter().fold(config, |config, dir| config.identity(credentials(dir).1));
    let (endpoint, _inside) = (Endpoint::from_shared(format!("https://{address}")).unwrap(), RUNTIME.enter());
    endpoint.tls_config(config.domain_name("node.berth.csi.local")).unwrap().connect_lazy()
}

/// The id of a volume's standby.
pub fn standby_id(volume: &str) -> String {
    volume.replacen('v', "r", 1)
}

pub struct Agent {
    server: Server,
    name: &'static str,
    address: String,
    metrics: String,
    tls: PathBuf,
}

impl Deref for Agent {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.server
    }
}

impl DerefMut for Agent {
    fn deref_mut(&mut self) -> &mut Server {
        &mut self.server
    }
}

fn until_not_aborted<T>(order: impl Fn() -> Result<T, Status>) -> Result<T, Status> {
    loop {
        match order() {
            Err(status) if status.code() == Code::Aborted && !status.message().contains("changing hands") => {
                std::thread::sleep(std::time::Duration::from_millis(20))
            }
            other => return other,
        }
    }
}

impl Agent {
    /// The nodes `a` and `b`. `pool` is given each one's sandbox and index, and returns its `--pool`.
    pub fn pair(pool: impl Fn(&Sandbox, usize) -> String) -> [Self; 2] {
        let sandboxes = [(); 2].map(|()| Arc::new(Sandbox::new()));
        let tls = sandboxes[0].path("tls");
        run(BERTH, &["certs", text(&tls)]);
        [("a", 0), ("b", 1)].map(|(name, index)| {
            let (address, metrics, pool) = (new_address(), new_address(), pool(&sandboxes[index], index));
            let (own, dir) = (["node", "--node-id", name, "--pool", &pool], tls.join("node"));
            let network = ["--listen", &address, "--metrics-listen", &metrics, "--tls-dir", text(&dir)];
            let server = Server::launch(&sandboxes[index], name, &[&own[..], &network].concat());
            Self { server, name, address, metrics, tls: tls.clone() }
        })
    }

    /// Each with a `dir` pool on a filesystem of its own.
    pub fn pair_on(filesystem: &str, size: i64, options: &str) -> [Self; 2] {
        Self::pair(|sandbox, _| (sandbox.disk("pool", filesystem, size), format!("default=dir:pool{options}")).1)
    }

    fn channel(&self) -> Channel {
        dial_agent(&self.address, &self.tls, Some(&self.tls.join("controller")))
    }

    fn custodian(&self) -> CustodianClient<Channel> {
        CustodianClient::new(self.channel())
    }

    /// As the controller, which alone may ask for a volume that is not pinned.
    pub fn create_unpinned(&self, spec: &Spec) -> Result<String, Status> {
        Ok(Client(self.channel()).create_patiently(&spec.clone().with("failover", "durability"))?.volume_id)
    }

    fn copy(&self, id: &str) -> Result<Option<own::Volume>, Status> {
        Ok(call(self.custodian().get_holding(own::GetVolumeRequest { volume: id.into() }))?.copy)
    }

    fn generation(&self, id: &str) -> Result<u64, Status> {
        Ok(self.copy(id)?.unwrap().custody.unwrap().generation)
    }

    pub fn standby(&self, id: &str) -> Result<Option<own::Volume>, Status> {
        let all = call(AdminClient::new(self.channel()).list_standbys(own::ListVolumesRequest::default()))?.volumes;
        Ok(all.into_iter().find(|standby| standby.id == standby_id(id)))
    }

    /// Stages and publishes it, with consent for the generation that it has.
    pub fn use_volume(&self, spec: &Spec, id: &str) -> Mounted {
        let (generation, (answers, outgoing)) = (self.generation(id).ok(), tokio::sync::mpsc::channel(1));
        let mut questions = call(self.custodian().petitions(ReceiverStream::new(outgoing))).unwrap();
        let _consenting = AbortOnDropHandle::new(RUNTIME.spawn(async move {
            while let Ok(Some(own::Petition { number, .. })) = questions.message().await {
                let _ = answers.send(own::Ruling { number, generation, ..Default::default() }).await;
            }
        }));
        let at = self.paths(id, spec);
        eventually("it is staged", || self.stage(&at).is_ok());
        self.publish(&at, false).unwrap();
        at
    }

    fn addressed(&self, mut handover: own::Handover) -> own::Handover {
        handover.ticket.as_mut().unwrap().address = self.address.clone();
        handover
    }

    /// The order that would make `to` follow a snapshot of the volume.
    pub fn cut_round(&self, id: &str, to: &Self) -> Result<own::FollowRequest, Status> {
        self.cut_round_after(id, to.standby(id)?)
    }

    /// The same, from a controller to which the standby last looked like that.
    pub fn cut_round_after(&self, id: &str, standby: Option<own::Volume>) -> Result<own::FollowRequest, Status> {
        let own::Custody { version, point_unix_nanos, .. } = standby.and_then(|it| it.custody).unwrap_or_default();
        let request = own::RoundRequest {
            volume: id.into(),
            generation: self.generation(id)?,
            version,
            point_unix_nanos,
            ..Default::default()
        };
        let handover = Some(self.addressed(call(self.custodian().cut_round(request))?));
        Ok(own::FollowRequest { handover, base: version.filter(|_| point_unix_nanos.is_some()) })
    }

    pub fn follow(&self, order: own::FollowRequest) -> Result<(), Status> {
        call(self.custodian().follow(order)).map(drop)
    }

    /// The one that waits for the unstage.
    pub fn last_round(&self, id: &str, to: &Self) -> Result<(), Status> {
        let request = own::RoundRequest {
            volume: id.into(),
            generation: self.generation(id)?,
            is_last: true,
            ..Default::default()
        };
        let handover = Some(self.addressed(call(self.custodian().cut_round(request))?));
        to.follow(own::FollowRequest { handover, base: to.standby(id)?.and_then(|it| it.custody?.version) })
    }

    pub fn round(&self, id: &str, to: &Self) -> Result<(), Status> {
        let end = own::RoundRequest { volume: id.into(), version: self.send_point(id, to)?, ..Default::default() };
        call(self.custodian().end_round(end)).map(drop)
    }

    /// One of those before a move, which a controller does not end.
    pub fn early_round(&self, id: &str, to: &Self) -> Result<(), Status> {
        self.send_point(id, to).map(drop)
    }

    /// Returns its version.
    fn send_point(&self, id: &str, to: &Self) -> Result<Option<u64>, Status> {
        let start = std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos();
        // An earlier one that was cut off comes first.
        until_not_aborted(|| match to.standby(id)?.map(|it| (it.copying, it.custody.unwrap())) {
            Some((None, custody)) if custody.point_unix_nanos.is_some_and(|time| u128::from(time) > start) => {
                Ok(custody.version)
            }
            Some((Some(_), custody)) if custody.point_unix_nanos.is_some() => {
                Err(Status::aborted("it applies its journal"))
            }
            _ => to.follow(self.cut_round(id, to)?).and(Err(Status::aborted("it may have an earlier point"))),
        })
    }

    /// All steps of a move of the volume, which this node has had as `generation`. It can be repeated.
    pub fn hand_over(&self, id: &str, generation: u64, to: &Self) -> Result<(), Status> {
        let order = |node: &Self, generation| {
            let title = Some(own::Title { node: node.name.into(), generation });
            own::Order { volume: id.into(), title, ..Default::default() }
        };
        let is_there = || Ok::<_, Status>(to.copy(id)?.is_some_and(|copy| copy.copying.is_none()));
        until_not_aborted(|| match is_there()? {
            true => Ok(own::Done {}),
            false => {
                call(to.custodian().adopt(self.addressed(call(self.custodian().release(order(self, generation)))?)))
            }
        })?;
        let next = order(to, generation + 1);
        if let Some(version) = self.copy(id)?.and_then(|copy| copy.custody?.version) {
            call(self.custodian().seal(own::Order { version, ..next.clone() }))?;
        }
        call(self.custodian().retire(next.clone())).and_then(|_| call(to.custodian().confirm(next))).map(drop)
    }

    /// With the volume's owner at `generation`.
    pub fn drop_standby(&self, id: &str, generation: u64) -> Result<(), Status> {
        let request = own::DropStandbyRequest { volume: id.into(), generation, to_trash: false };
        call(self.custodian().drop_standby(request)).map(drop)
    }

    /// With the volume's lost node at `generation`. It can be repeated.
    pub fn promote(&self, id: &str, generation: u64) -> Result<(), Status> {
        let (volume, generation) = (id.to_owned(), generation + 2);
        if self.copy(id)?.is_none_or(|copy| copy.custody.unwrap().arriving) {
            let request = own::PromoteRequest { volume: volume.clone(), generation, size_bytes: 0 };
            until_not_aborted(|| call(self.custodian().promote(request.clone())))?;
        }
        let title = Some(own::Title { node: self.name.into(), generation });
        call(self.custodian().confirm(own::Order { volume, title, ..Default::default() })).map(drop)
    }

    /// Makes an empty volume under the id of one whose node was lost at generation 1.
    pub fn replace(&self, id: &str, spec: &Spec) -> Result<(), Status> {
        let request = Some(csi::CreateVolumeRequest {
            secrets: Default::default(),
            ..spec.clone().with("failover", "availability").0
        });
        let replacement = own::ReplaceRequest { volume: id.into(), generation: 3, origin: "a".into(), request };
        call(self.custodian().replace(replacement))?;
        let title = Some(own::Title { node: self.name.into(), generation: 3 });
        call(self.custodian().confirm(own::Order { volume: id.into(), title, ..Default::default() })).map(drop)
    }

    /// Tells a node that has returned who has its volume now.
    pub fn retire(&self, id: &str, owner: &Self) -> Result<(), Status> {
        let title = Some(own::Title { node: owner.name.into(), generation: owner.generation(id)? });
        call(self.custodian().retire(own::Order { volume: id.into(), title, ..Default::default() })).map(drop)
    }

    /// Of a volume or a standby that nothing writes to.
    pub fn bytes_of(&self, id: &str) -> Vec<u8> {
        if !self.is_on_lvm() {
            return fs::read(self.file(id, "data.img")).unwrap();
        }
        self.sandbox.lvm(&format!("lvchange -ay -K {}/{id}", self.sandbox.group()));
        let name = [self.sandbox.group(), id].map(|part| part.replace('-', "--")).join("-");
        let device = format!("/dev/dm-{}", run("dmsetup", &["info", "-c", "--noheadings", "-o", "minor", &name]));
        run("blockdev", &["--flushbufs", &device]);
        fs::read(device).unwrap()
    }

    /// The value of the first sample that has all of `words`.
    pub fn metric(&self, words: &[&str]) -> f64 {
        let all = http_get(&self.metrics, "/metrics").unwrap();
        let line = all.lines().find(|line| !line.starts_with('#') && words.iter().all(|word| line.contains(word)));
        line.unwrap().rsplit(' ').next().unwrap().parse().unwrap()
    }

    /// The MiB of data that it sends during `work`.
    pub fn sent_during(&self, work: impl FnOnce()) -> f64 {
        let sent = || self.metric(&["berth_transfer_bytes_total", "sent"]) / f64::from(1 << 20);
        let before = sent();
        work();
        sent() - before
    }
}
