//! What is known about the state of a volume's filesystem. A release that drops it only finds it out again.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A record must stay small.
const LONGEST_NOTE: usize = 300;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FilesystemNotes {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub damage: Option<FilesystemDamage>,
    /// Why the last stage could not grow it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub growth_failure: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_repair: Option<Repair>,
}

/// It needs a person.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FilesystemDamage {
    pub summary: String,
    /// Then a stage that succeeds shows that it is over.
    pub prevents_stage: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Repair {
    pub unix_seconds: u64,
    pub summary: String,
}

impl FilesystemNotes {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// The start of what a tool has printed, on one line.
pub fn summary_of(text: impl ToString) -> String {
    let mut line = text.to_string().split_whitespace().collect::<Vec<_>>().join(" ");
    line.retain(|c| !c.is_control());
    line.truncate(line.floor_char_boundary(LONGEST_NOTE));
    line
}

impl fmt::Display for FilesystemDamage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "its filesystem is damaged ({}); run `berth volume check`, and then `berth volume repair`",
            self.summary
        )
    }
}
