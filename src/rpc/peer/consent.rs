//! Both ends of the stream through which a node asks a controller for consent to stage.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::{mpsc, oneshot},
    time::{sleep, timeout},
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status, Streaming};

use crate::rpc::{Routed, peer::agent::Sender, request, status::Refusal};
use crate::{
    cluster::{Link, RouteError, Verdict},
    kubernetes::Kubernetes,
    node::NodeError,
    proto::berth::{self, custodian_client::CustodianClient},
    volume::{Generation, VolumeId},
};

/// Above the time that a controller waits for a move, and under kubelet's two minutes.
const PATIENCE: Duration = Duration::from_secs(100);
const REOPEN_PAUSE: Duration = Duration::from_secs(1);

/// One controller's stream.
struct Line {
    petitions: Sender<berth::Petition>,
    /// The last number given out, and who waits for which.
    waiting: Mutex<(u64, HashMap<u64, oneshot::Sender<berth::Ruling>>)>,
}

/// The node's end.
#[derive(Default)]
pub struct Consents(Mutex<Vec<Arc<Line>>>);

/// Fails the waiting petitions however the stream ends.
struct Attached<'a>(&'a Consents, Arc<Line>);

impl Drop for Attached<'_> {
    fn drop(&mut self) {
        self.0.0.lock().retain(|line| !Arc::ptr_eq(line, &self.1));
        self.1.waiting.lock().1.clear();
    }
}

impl Line {
    async fn ask(&self, id: VolumeId) -> Option<berth::Ruling> {
        let (answer, ruling) = oneshot::channel();
        let number = {
            let (last, waiting) = &mut *self.waiting.lock();
            *last += 1;
            waiting.retain(|_, waiter| !waiter.is_closed());
            waiting.insert(*last, answer);
            *last
        };
        self.petitions.send(Ok(berth::Petition { number, volume: id.into() })).await.ok()?;
        timeout(PATIENCE, ruling).await.ok()?.ok()
    }
}

impl Consents {
    pub async fn attach(self: Arc<Self>, petitions: Sender<berth::Petition>, mut rulings: Streaming<berth::Ruling>) {
        let attached = Attached(&self, Arc::new(Line { petitions, waiting: Mutex::default() }));
        self.0.lock().push(attached.1.clone());
        while let Ok(Some(ruling)) = rulings.message().await {
            let waiter = attached.1.waiting.lock().1.remove(&ruling.number);
            let _ = waiter.map(|waiter| waiter.send(ruling));
        }
    }

    /// Asks a controller, if a stage was refused for a reason that one can remove.
    pub async fn ask_after(&self, id: VolumeId, refusal: NodeError) -> Result<Generation, Refusal> {
        use NodeError::*;
        let last_word = match refusal {
            NeedsConsent(_) => NeedsConsent("none answers"),
            ChangingHands | Copying(..) | Moved(_) | Elsewhere | NotFound(_) => refusal,
            other => return Err(other.into()),
        };
        // They take turns, so that one that has lost the API server does not block all stages.
        let lines = {
            let mut lines = self.0.lock();
            let step = lines.len().min(1);
            lines.rotate_left(step);
            lines.clone()
        };
        for line in lines {
            let Some(ruling) = line.ask(id).await else { continue };
            return match (ruling.generation, Code::from(ruling.code)) {
                (Some(generation), _) => Ok(Generation(generation)),
                (None, Code::Ok) => Err(last_word.into()),
                (None, code) => Err(RouteError::Verdict(Verdict { code, message: ruling.message }).into()),
            };
        }
        Err(last_word.into())
    }
}

impl Routed {
    /// The controller's end, for each node as it connects.
    pub async fn hear_petitions(self, kubernetes: Arc<Kubernetes>, mut links: mpsc::UnboundedReceiver<Link>) {
        while let Some(link) = links.recv().await {
            let (routed, kubernetes) = (self.clone(), kubernetes.clone());
            tokio::spawn(async move {
                let hear = async {
                    // An older agent has no volume that moves.
                    while routed
                        .hear(&kubernetes, &link)
                        .await
                        .is_err_and(|status| status.code() != Code::Unimplemented)
                    {
                        sleep(REOPEN_PAUSE).await;
                    }
                };
                tokio::select! {
                    () = hear => {}
                    () = link.closed() => {}
                }
            });
        }
    }

    async fn hear(&self, kubernetes: &Arc<Kubernetes>, link: &Link) -> Result<(), Status> {
        let (rulings, outgoing) = mpsc::channel(16);
        let mut petitions =
            CustodianClient::new(link.channel()).petitions(ReceiverStream::new(outgoing)).await?.into_inner();
        while let Some(berth::Petition { number, volume }) = petitions.message().await? {
            let (calls, kubernetes, node, rulings) =
                (self.calls.clone(), kubernetes.clone(), link.node.clone(), rulings.clone());
            tokio::spawn(async move {
                let work = async { Ok(kubernetes.consent(request::id(&volume)?, &node).await?) };
                let ruling = match calls.change("Petition", &volume, work).await {
                    Ok(consent) => {
                        berth::Ruling { number, generation: consent.into_inner().map(|it| it.0), ..Default::default() }
                    }
                    Err(status) => berth::Ruling {
                        number,
                        generation: None,
                        code: status.code().into(),
                        message: status.message().into(),
                    },
                };
                let _ = rulings.send(ruling).await;
            });
        }
        Ok(())
    }
}
