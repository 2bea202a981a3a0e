//! The table's only writer. It takes what the sources hold, resolves it, compiles it and applies it.

mod gateway;
mod ledger;
mod preview;
mod reload;
mod resolve;
mod served;
mod status;
mod succession;
#[cfg(test)]
mod tests;
mod thread;

pub use self::preview::preview_cluster;
pub use gateway::{Gateway, UpgradeState};
pub use ledger::Ledger;
pub use resolve::{History, Refusal, Resolved, Settings, resolve};
pub use served::LoadFlags;
pub use status::ConfigStatus;
pub use succession::{Predecessor, hand_over};
pub use thread::{Handle, Sources, StartError, start};
