//! The table's only writer. It takes what the sources hold, resolves it, compiles it and applies it.

mod compile;
mod gateway;
mod ledger;
mod reload;
mod resolve;
mod status;
#[cfg(test)]
mod tests;
mod thread;

pub use gateway::Gateway;
pub use ledger::Ledger;
pub use resolve::{History, Refusal, Resolved, Settings, resolve};
pub use status::ConfigStatus;
pub use thread::{Handle, Sources, StartError, start};
