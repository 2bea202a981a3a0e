//! `/wait`: answers once the files, as they are now, have been judged.

use serde::{Deserialize, Serialize};

use super::http::Response;
use super::query::{BadRequest, json};
use crate::controller::Gateway;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Verdict {
    /// The files are what is served.
    pub live: bool,
    pub generation: u64,
    pub error: Option<String>,
    pub version: String,
    pub pid: u32,
    pub upgrade_error: Option<String>,
}

pub async fn answer(gateway: &Gateway) -> Result<Response, BadRequest> {
    if !gateway.judge_files().await || !gateway.is_ready() {
        return Err(BadRequest::Unavailable("the gateway is starting or stopping"));
    }
    // The new process reads the files anew, so its verdict is the one that counts.
    BadRequest::unless_settled(gateway)?;
    let config = gateway.config.get();
    json(&Verdict {
        live: config.errors.is_empty(),
        generation: config.generation,
        error: config.error_text(),
        version: env!("CARGO_PKG_VERSION").to_owned(),
        pid: std::process::id(),
        upgrade_error: gateway.upgrade_error(),
    })
}
