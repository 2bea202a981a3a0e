//! `/config`: an outline of what is being served, which `snigate diff` compares files with.

use serde::{Deserialize, Serialize};

use super::http::Response;
use super::query::{BadRequest, Query, json};
use crate::controller::{Gateway, LoadFlags};
use crate::domain::store::StoredRecord;
use crate::route;

#[derive(Serialize, Deserialize)]
pub struct ServedConfig<Flags = LoadFlags, Outline = route::Outline> {
    /// 0 until the first configuration is served.
    pub generation: u64,
    pub flags: Flags,
    pub record: StoredRecord,
    pub outline: Outline,
}

pub fn answer(gateway: &Gateway, _: &Query) -> Result<Response, BadRequest> {
    // In this order, what is served is never older than the generation says.
    let (generation, served) = (gateway.config.get().generation, gateway.config.served());
    let outline = served.loaded().lazy_outline();
    json(&ServedConfig { generation, flags: &gateway.flags, record: served.record(), outline })
}
