//! `/config`: the view of what is being served, which `snigate diff` compares files with.

use serde::{Deserialize, Serialize};

use super::http::Response;
use super::query::{BadRequest, Query, json};
use crate::controller::{Gateway, LoadFlags};
use crate::domain::store::StoredRecord;
use crate::view::View;

#[derive(Serialize, Deserialize)]
pub struct ServedConfig<Flags = LoadFlags, Table = View> {
    /// 0 until the first configuration is served.
    pub generation: u64,
    pub flags: Flags,
    pub record: StoredRecord,
    pub view: Table,
}

pub fn answer(gateway: &Gateway, _: &Query) -> Result<Response, BadRequest> {
    // The generation is read first, so that what is served is never older than it says.
    let generation = gateway.config.get().generation;
    let served = gateway.config.served();
    let view = served.loaded().lazy_view();
    json(&ServedConfig { generation, flags: &gateway.flags, record: served.record(), view })
}
