//! Whether the kernel took a connection over, or why not.

use super::labels::label_enum;

label_enum! {
    /// Up to `Full`, the reasons are in the order of `enum state` in the BPF programs.
    pub enum OffloadResult {
        Offloaded = "offloaded",
        Unseen = "unseen",
        EarlyData = "early_data",
        Unanswered = "unanswered",
        Options = "options",
        Mss = "mss",
        Fragments = "fragments",
        Route = "route",
        Full = "full",
        Family = "family",
        Upgrade = "upgrade",
    }
}
