//! When a volume is defragmented, and how much of it. The pool knows how.

use std::sync::Arc;

use crate::{
    node::{Node, NodeError},
    volume::{Volume, VolumeId},
};

/// The MiB that are rewritten after a round, for each second between two and in all.
const MEBIBYTES_PER_SECOND: u64 = 4;
const MOST_MEBIBYTES: u64 = 512;

impl Node {
    /// It takes no lock. It ends as the pod does, which is before anything can move or delete the volume.
    pub(super) async fn defragment(self: &Arc<Self>, id: VolumeId, base: Arc<Volume>) -> Result<(), NodeError> {
        let work = move |node: &Arc<Self>| {
            let ((pool, volume), uses) = (node.ready(id)?, node.uses.of(id).len());
            let most = volume.settings.standby_seconds.saturating_mul(MEBIBYTES_PER_SECOND).min(MOST_MEBIBYTES);
            let goes_on = || !node.stopping.is_cancelled() && node.uses.of(id).len() >= uses.max(1);
            if pool.spec.defragment && most > 0 && goes_on() {
                pool.expect_no_fault()?;
                let joined =
                    pool.views().defragment(&base, most.try_into().unwrap_or_default(), &pool.ledger, &goes_on)?;
                node.defragmented.inc_by((joined as u64) << 20);
            }
            Ok(())
        };
        self.inspect("its extents", Some(id), work).await
    }
}
