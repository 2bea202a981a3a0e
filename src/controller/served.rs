//! What is being served, and the flags that it was loaded under. With both, another process can preview a reload.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::domain::store::{Record, StoredRecord};
use crate::model::{Claim, Domain, Endpoints, Routing};
use crate::view::Loaded;

/// The routing and the endpoints are the very ones that the table and the pools hold.
#[derive(Default)]
pub struct Served {
    pub routing: Arc<Routing>,
    pub endpoints: Arc<Endpoints>,
    pub domains: Vec<(Domain, Claim)>,
}

impl Served {
    pub fn loaded(&self) -> Loaded<'_> {
        Loaded { routing: &self.routing, endpoints: &self.endpoints, domains: &self.domains }
    }

    /// Which Domain has which host, which the next load goes by.
    pub fn record(&self) -> StoredRecord {
        Record::default().succeeded_by(&self.domains, |_| 0).to_stored()
    }
}

/// The flags of `run` that bear on what files come to, as they are written.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LoadFlags {
    pub listen: Vec<String>,
    pub scope: Vec<String>,
    pub route: Vec<String>,
    pub platform_domain: Option<String>,
    pub strict: bool,
    pub kubernetes: bool,
}
