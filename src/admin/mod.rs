//! The read-only admin and metrics addresses, the control socket, and the plain HTTP listener for ACME.

mod challenge;
mod config;
mod connections;
mod control;
mod explain;
mod hosts;
pub mod http;
mod metrics;
mod page;
mod query;
mod routes;
mod status;
mod wait;

pub use challenge::answer_challenge;
pub use config::ServedConfig;
pub use connections::{DrainProgress, MAX_PAGE_SIZE};
pub use control::ControlSocket;
pub use explain::Live;
pub use routes::{answer, answer_monitor};
pub use wait::Verdict;
