//! The read-only admin address.

mod challenge;
pub mod http;
mod metrics;
mod routes;
mod status;

use std::sync::Arc;

pub use challenge::answer_challenge;
pub use routes::answer;

use crate::dataplane::Gateway;
use crate::domain::Domains;

/// What the admin address tells of.
#[derive(Clone)]
pub struct Subject {
    pub gateway: Arc<Gateway>,
    pub domains: Arc<Domains>,
}
