//! The read-only admin address.

mod metrics;
mod routes;
mod status;

use std::sync::Arc;

pub use routes::answer;

use crate::domain::Domains;
use crate::gateway::Gateway;

/// What the admin address tells of.
#[derive(Clone)]
pub struct Subject {
    pub gateway: Arc<Gateway>,
    pub domains: Arc<Domains>,
}
