//! Both ends of the stream through which a node asks a controller for consent to stage.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::{mpsc, oneshot},
    time::{sleep, timeout},
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status, Streaming};

use crate::rpc::{Calls, Routed, peer::agent::Sender, request, status::Refusal};
use crate::{
    cluster::{Link, RouteError, Verdict},
    kubernetes::Ownership,
    node::NodeError,
    proto::berth::{self, custodian_client::CustodianClient},
    volume::{Generation, VolumeId},
};

/// Above the time that a controller waits for a move, and under kubelet's two minutes.
const PATIENCE: Duration = Duration::from_secs(100);
const REOPEN_PAUSE: Duration = Duration::from_secs(1);

/// One controller's stream.
struct Line {
    questions: Sender<berth::Petition>,
    /// The last number given out, and who waits for which.
    waiting: Mutex<(u64, HashMap<u64, oneshot::Sender<berth::Ruling>>)>,
}

/// The node's end.
#[derive(Default)]
pub struct Consents(Mutex<Vec<Arc<Line>>>);

/// Fails the waiting questions however the stream ends.
struct Attached<'a>(&'a Consents, Arc<Line>);

impl Drop for Attached<'_> {
    fn drop(&mut self) {
        self.0.0.lock().retain(|line| !Arc::ptr_eq(line, &self.1));
        self.1.waiting.lock().1.clear();
    }
}

impl Line {
    async fn ask(&self, id: VolumeId) -> Option<berth::Ruling> {
        let (waiter, answer) = oneshot::channel();
        let number = {
            let (last, waiting) = &mut *self.waiting.lock();
            *last += 1;
            waiting.retain(|_, other| !other.is_closed());
            waiting.insert(*last, waiter);
            *last
        };
        self.questions.send(Ok(berth::Petition { number, volume: id.into() })).await.ok()?;
        timeout(PATIENCE, answer).await.ok()?.ok()
    }
}

impl Consents {
    pub async fn attach(self: Arc<Self>, questions: Sender<berth::Petition>, mut answers: Streaming<berth::Ruling>) {
        let attached = Attached(&self, Arc::new(Line { questions, waiting: Mutex::default() }));
        self.0.lock().push(attached.1.clone());
        while let Ok(Some(answer)) = answers.message().await {
            let waiter = attached.1.waiting.lock().1.remove(&answer.number);
            let _ = waiter.map(|waiter| waiter.send(answer));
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
            let Some(answer) = line.ask(id).await else { continue };
            return match (answer.generation, Code::from(answer.code)) {
                (Some(generation), _) => Ok(Generation(generation)),
                (None, Code::Ok) => Err(last_word.into()),
                (None, code) => Err(RouteError::Verdict(Verdict { code, message: answer.message }).into()),
            };
        }
        Err(last_word.into())
    }
}

impl Routed {
    /// The controller's end, for each node as it connects.
    pub async fn answer_stages(self, ownership: Arc<Ownership>, mut links: mpsc::UnboundedReceiver<Link>) {
        while let Some(link) = links.recv().await {
            let (calls, ownership) = (self.calls.clone(), ownership.clone());
            tokio::spawn(async move {
                let listen = async {
                    // An older agent has no volume that moves.
                    while answer(&calls, &ownership, &link).await.is_err_and(|it| it.code() != Code::Unimplemented) {
                        sleep(REOPEN_PAUSE).await;
                    }
                };
                tokio::select! {
                    () = listen => {}
                    () = link.closed() => {}
                }
            });
        }
    }
}

async fn answer(calls: &Calls, ownership: &Arc<Ownership>, link: &Link) -> Result<(), Status> {
    let (answers, outgoing) = mpsc::channel(16);
    let mut questions =
        CustodianClient::new(link.channel()).petitions(ReceiverStream::new(outgoing)).await?.into_inner();
    while let Some(berth::Petition { number, volume }) = questions.message().await? {
        let (calls, ownership, node, answers) = (calls.clone(), ownership.clone(), link.node.clone(), answers.clone());
        tokio::spawn(async move {
            let work = async { Ok(ownership.consent(request::id(&volume)?, &node).await?) };
            let mut answer = berth::Ruling { number, ..Default::default() };
            match calls.change("Petition", &volume, work).await {
                Ok(consent) => answer.generation = consent.into_inner().map(|generation| generation.0),
                Err(status) => (answer.code, answer.message) = (status.code().into(), status.message().into()),
            }
            let _ = answers.send(answer).await;
        });
    }
    Ok(())
}
