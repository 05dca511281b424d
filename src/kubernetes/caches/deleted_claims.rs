//! The claims that were deleted last. A claim is gone by the time its volume is, and the trash wants to keep it.

use std::collections::VecDeque;

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::ResourceExt;
use parking_lot::Mutex;

use crate::objects::{LARGEST_OBJECTS, unbound_claim};

/// Of JSON: some ten thousand claims.
const MOST_BYTES: usize = 4 << 20;

/// Each by its UID, oldest first, and their sum in bytes.
#[derive(Default)]
pub struct DeletedClaims(Mutex<(VecDeque<(String, String)>, usize)>);

impl DeletedClaims {
    pub(super) fn note(&self, claim: &PersistentVolumeClaim) {
        let (uid, mut claim) = (claim.uid().unwrap_or_default(), unbound_claim(claim));
        claim.metadata.annotations.take_if(|all| all.values().map(String::len).sum::<usize>() > LARGEST_OBJECTS);
        let (json, (all, bytes)) = (serde_json::to_string(&claim).unwrap_or_default(), &mut *self.0.lock());
        *bytes += json.len();
        all.push_back((uid, json));
        while *bytes > MOST_BYTES
            && let Some((_, oldest)) = all.pop_front()
        {
            *bytes -= oldest.len();
        }
    }

    pub fn get(&self, uid: &str) -> Option<PersistentVolumeClaim> {
        serde_json::from_str(&self.0.lock().0.iter().rfind(|(its, _)| its == uid)?.1).ok()
    }
}
