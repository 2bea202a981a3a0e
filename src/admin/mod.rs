//! The read-only admin address, the control socket, and the plain HTTP listener for ACME.

mod challenge;
mod config;
mod connections;
mod control;
mod explain;
pub mod http;
mod metrics;
mod page;
mod query;
mod routes;
mod status;
mod wait;

pub use challenge::answer_challenge;
pub use config::ServedConfig;
pub use connections::MAX_PAGE_SIZE;
pub use control::ControlSocket;
pub use explain::Live;
pub use routes::answer;
pub use wait::Verdict;
