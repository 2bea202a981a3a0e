//! The table's only writer. It takes what the sources hold, resolves it, compiles it and applies it.

mod gateway;
mod ledger;
mod reload;
mod resolve;
mod status;
mod succession;
#[cfg(test)]
mod tests;

pub use gateway::{Gateway, UpgradeState};
pub use ledger::Ledger;
pub use reload::{Handle, Sources, StartError, preview_cluster, start};
pub use resolve::{History, LoadRefusal, LoadSettings, Resolved, resolve};
pub use status::{ConfigStatus, LoadFlags};
pub use succession::{Predecessor, hand_over};
