//! The read-only admin address, and the plain HTTP listener for ACME.

mod challenge;
pub mod http;
mod metrics;
mod routes;
mod status;

pub use challenge::answer_challenge;
pub use routes::answer;
