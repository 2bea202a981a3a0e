//! Whether the kernel took a connection over, or why not.

use serde::{Deserialize, Serialize};

/// Up to `Full`, the reasons are in the order of `enum state` in the BPF programs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OffloadResult {
    Offloaded,
    Unseen,
    EarlyData,
    Unanswered,
    Options,
    Mss,
    Fragments,
    Route,
    Full,
    Family,
    Upgrade,
}

impl OffloadResult {
    pub const ALL: [Self; 11] = [
        Self::Offloaded,
        Self::Unseen,
        Self::EarlyData,
        Self::Unanswered,
        Self::Options,
        Self::Mss,
        Self::Fragments,
        Self::Route,
        Self::Full,
        Self::Family,
        Self::Upgrade,
    ];

    /// The word in metrics.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Offloaded => "offloaded",
            Self::Unseen => "unseen",
            Self::EarlyData => "early_data",
            Self::Unanswered => "unanswered",
            Self::Options => "options",
            Self::Mss => "mss",
            Self::Fragments => "fragments",
            Self::Route => "route",
            Self::Full => "full",
            Self::Family => "family",
            Self::Upgrade => "upgrade",
        }
    }
}
