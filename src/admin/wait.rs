//! `/wait`: answers once the files, as they are now, have been judged.

use serde::{Deserialize, Serialize};

use super::http::Response;
use super::query::{BadRequest, json};
use crate::controller::{ConfigStatus, Gateway};
use crate::manifest::diagnostic::Diagnostic;

/// Keys may be missing: after an upgrade that failed, the new command asks the release before it.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Verdict {
    /// The files are what is served.
    pub live: bool,
    pub generation: u64,
    pub error: Option<String>,
    #[serde(default)]
    pub warning_count: usize,
    #[serde(default)]
    pub warnings: Vec<String>,
    pub version: String,
    pub pid: u32,
    pub upgrade_error: Option<String>,
    /// A reload has followed the upgrade that failed, so that upgrade is not what is being waited for.
    #[serde(default)]
    pub reloaded_since_upgrade_error: bool,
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
        warning_count: config.warnings.len(),
        warnings: config.warnings.iter().take(ConfigStatus::SHOWN).map(Diagnostic::one_line).collect(),
        version: env!("CARGO_PKG_VERSION").to_owned(),
        pid: std::process::id(),
        upgrade_error: gateway.upgrade_error(),
        reloaded_since_upgrade_error: gateway.has_reloaded_since_failed_upgrade(),
    })
}
