//! The key `nodes` of a pool: one glob on the node id, or a list of them.

use std::fmt;

use glob::{MatchOptions, Pattern};
use serde::{
    Deserialize, Deserializer,
    de::{Error, SeqAccess, Visitor, value::SeqAccessDeserializer},
};

use crate::volume::{NodeId, Quoted};

pub struct NodePatterns(pub Vec<String>);

impl NodePatterns {
    /// Why this node, or any, may not get a pool that was meant for it.
    pub fn warnings(&self, node: &NodeId) -> Vec<String> {
        let matches = |text: &str, node: &str, case_sensitive| {
            Pattern::new(text)
                .is_ok_and(|it| it.matches_with(node, MatchOptions { case_sensitive, ..MatchOptions::new() }))
        };
        let (node, host) = (node.as_str(), node.as_str().split('.').next().unwrap_or_default());
        let has_match = self.0.iter().any(|text| matches(text.trim(), node, true));
        let warning = |text: &str| {
            let why = if matches(text, node, true) {
                return None;
            } else if text.contains([',', ' ', ';', '|', '{']) {
                "is one pattern, since a comma or the like does not separate names here; write a list such as [db-1, db-2]".into()
            } else if text.contains(['^', '$', '+', '\\', '('])
                || (!has_match && matches(&text.replace(".*", "*"), node, true))
            {
                "looks like a regular expression; write a glob such as db-*".into()
            } else if !has_match && (matches(text, node, false) || matches(text, host, false)) {
                format!("does not match this node, {}, since letter case and the domain count", Quoted(node))
            } else {
                return None;
            };
            Some(format!("nodes: {} {why}", Quoted(text)))
        };
        let empty =
            self.0.is_empty().then(|| "nodes is empty, so no node gets the pool; leave it out to mean all".into());
        self.0.iter().filter_map(|text| warning(text.trim())).chain(empty).collect()
    }
}

// An untagged enum would read a name such as 007 as a number.
impl<'de> Deserialize<'de> for NodePatterns {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(OneOrMany).map(Self)
    }
}

struct OneOrMany;

impl<'de> Visitor<'de> for OneOrMany {
    type Value = Vec<String>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a glob on the node id, or a list of them")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Vec<String>, E> {
        Ok(vec![text.into()])
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Vec<String>, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(list))
    }
}
