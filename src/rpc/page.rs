//! One page of a list. Its token is its first id, so it stays valid while volumes come and go.

use super::request::RequestError;
use crate::{
    proto::berth,
    volume::{IdType, Selection, VolumeId},
};

/// Keeps a page under the 4 MiB that clients accept.
const LONGEST_PAGE: usize = 2000;

/// What a page holds, and the next one's token.
pub type Listed = (Vec<berth::Volume>, String);

/// Selects one more than the page holds, to learn where the next begins.
#[derive(Clone, Copy)]
pub struct Page(pub Selection);

impl Page {
    pub fn parse(id_type: IdType, token: &str, max_entries: i32) -> Result<Self, RequestError> {
        let length = usize::try_from(max_entries).map_err(|_| RequestError::Negative("max_entries"))?;
        let length = if length == 0 { LONGEST_PAGE } else { length.min(LONGEST_PAGE) };
        let start = |token| VolumeId::parse_as(id_type, token).ok_or_else(|| RequestError::Token(token.into()));
        let start = Some(token).filter(|token| !token.is_empty()).map(start).transpose()?;
        Ok(Self(Selection { id_type, start, most: length + 1, source: None }))
    }

    /// An empty `source` is any. Nothing was made from an id that Berth never issued.
    pub fn made_from(self, text: &str) -> Self {
        let source = text.parse().ok();
        Self(Selection { source, most: if source.is_none() && !text.is_empty() { 0 } else { self.0.most }, ..self.0 })
    }

    /// `selected` has each id, also of a volume that has gone since. Or the page could be taken for the last.
    pub fn cut(self, selected: impl IntoIterator<Item = (VolumeId, Option<berth::Volume>)>) -> Listed {
        let mut selected = selected.into_iter();
        let volumes = selected.by_ref().take(self.0.most.saturating_sub(1)).filter_map(|(_, volume)| volume).collect();
        (volumes, selected.next().map(|(id, _)| id.to_string()).unwrap_or_default())
    }
}
