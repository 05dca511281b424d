//! Creates a volume from a backup.

use std::{ops::Range, sync::Arc};

use tokio_util::sync::CancellationToken;

use crate::{
    node::{Node, NodeError, Piece, Remote, RemoteView, Sink, View},
    store::{Fault, Restorable, StoreError},
    volume::{BackupId, CreateRequest, Digest, IdType, Version, Volume},
};

struct Stored {
    backup: Restorable,
    stop: CancellationToken,
    node_stops: CancellationToken,
}

impl Node {
    /// The store is asked only for what is not whole or running, so a repeated call needs none.
    pub(in crate::node) async fn restore(
        self: &Arc<Self>,
        request: CreateRequest,
        id: BackupId,
    ) -> Result<Arc<Volume>, NodeError> {
        let half_made = match self.create_from(request.clone(), Remote::Unasked).await {
            Err(NodeError::NeedsTicket(half_made)) => half_made,
            other => return other,
        };
        let view = self.view_of_backup(&request, &id, half_made.and_then(|(_, progress)| progress.version)).await;
        match (view, half_made) {
            (Ok((view, backup)), _) => {
                let name = request.name.clone();
                let created = self.create_from(request, Remote::Offered(view)).await;
                if self.pools.last_opened().all(|pool| pool.named(IdType::Volume, &name).is_empty()) {
                    let _ = tokio::task::spawn_blocking(move || backup.release()).await;
                }
                created
            }
            (Err(error @ (NodeError::NoSource(_) | NodeError::CannotCopy(_))), Some((copy, _))) => {
                self.exclusively(copy, move |lock| lock.delete(copy)).await.and(Err(error))
            }
            // No final answer while a part is here: the keys may be mended.
            (Err(error), Some((_, progress))) => Err(NodeError::Copying(progress, Some(error.to_string()))),
            (Err(error), None) => Err(error),
        }
    }

    async fn view_of_backup(
        &self,
        request: &CreateRequest,
        id: &BackupId,
        resuming: Option<Version>,
    ) -> Result<(RemoteView, Restorable), NodeError> {
        // Two clusters may have nodes and volumes of one name, and never pools of one tag.
        let tag = self.pools.slot(&request.parameters.pool)?.last_opened().map(|pool| pool.disks().tag().0);
        let reader = Digest::of(format!("{tag:?} {}", request.name));
        let found = self.backups.stores.get(&id.store)?.restorable(id, reader, resuming).await.map_err(made_final)?;
        let backup = match found {
            Some(backup) => backup,
            None if self.unfinished(id).is_none() => return Err(NodeError::NoSource(IdType::Snapshot)),
            None => return Err(StoreError { store: id.store.clone(), fault: Fault::Unfinished }.into()),
        };
        let (shape, version, stop) = (backup.backup().shape(), backup.version, self.stopping.child_token());
        let turns = self.backups.turns.get(&id.store).map(|turns| turns.restores.clone());
        let view = Box::new(Stored { backup: backup.clone(), stop: stop.clone(), node_stops: self.stopping.clone() });
        Ok((RemoteView { shape, version, view, bandwidth: None, turns, stop: Some(stop), is_read_back: false }, backup))
    }
}

fn made_final(error: StoreError) -> NodeError {
    if error.fault.is_damage() { NodeError::CannotCopy(error.to_string()) } else { error.into() }
}

impl View for Stored {
    fn read(&mut self, range: Range<u64>, sink: Sink) -> Result<(), NodeError> {
        let mut read = || {
            let mut download = self.backup.download(range.clone(), &self.stop).map_err(made_final)?;
            while let Some((offset, bytes)) = download.next().map_err(made_final)? {
                // A thin volume takes no room for the zeros in a chunk.
                let runs = crate::linux::image::runs_of_data(offset, bytes).into_iter();
                let runs = runs.map(|(at, run)| match usize::try_from(range.start.saturating_sub(at)) {
                    Ok(done) if done < run.len() => Some((at + done as u64, &run[done..])),
                    _ => None,
                });
                runs.flatten().try_for_each(|(at, run)| sink(Piece::Data(at, run)))?;
            }
            Ok(())
        };
        let outcome: Result<(), NodeError> = read();
        if outcome.as_ref().err().is_none_or(|error| error.as_final_for_copy().is_some()) {
            self.backup.release();
        }
        outcome
    }
}

impl Drop for Stored {
    /// Its job is stopped, running or queued, when the half-made volume is deleted.
    fn drop(&mut self) {
        if self.stop.is_cancelled() && !self.node_stops.is_cancelled() {
            self.backup.release();
        }
    }
}
