//! `/config` and `/wait`: what is being served, for `snigate diff`, and the verdict on the files.

use serde::{Deserialize, Serialize};

use super::query::{Query, QueryResult, Rejection, json};
use crate::controller::{ConfigStatus, Gateway, LoadFlags};
use crate::domain::store::StoredRecord;
use crate::manifest::diagnostic::Diagnostic;
use crate::view::{View, view};

#[derive(Serialize, Deserialize)]
pub struct ServedConfig<Flags = LoadFlags, Table = View> {
    /// 0 until the first configuration is served.
    pub generation: u64,
    pub flags: Flags,
    pub record: StoredRecord,
    pub view: Table,
}

pub fn served(gateway: &Gateway, _: &Query) -> QueryResult {
    // The generation is read first, so that what is served is never older than it says.
    let generation = gateway.config.get().generation;
    let served = gateway.config.served();
    let view = served.loaded().lazy_view();
    json(&ServedConfig { generation, flags: &gateway.flags, record: served.record(), view })
}

view! {
    /// Keys may be missing: after an upgrade that failed, the new command asks the release before it.
    Verdict(gateway => &Gateway, config => &ConfigStatus) {
        /// The files are what is served.
        live: bool = config.errors.is_empty(),
        generation: u64 = config.generation,
        error: Option<String> = config.error_text(),
        #[serde(default)]
        warning_count: usize = config.warnings.len(),
        #[serde(default)]
        warnings: Vec<String> =
            config.warnings.iter().take(ConfigStatus::SHOWN).map(Diagnostic::one_line).collect(),
        version: String = env!("CARGO_PKG_VERSION").to_owned(),
        pid: u32 = std::process::id(),
        upgrade_error: Option<String> = gateway.upgrade_error(),
        /// A reload has followed the upgrade that failed, so that upgrade is not what is being waited for.
        #[serde(default)]
        reloaded_since_upgrade_error: bool = gateway.has_reloaded_since_failed_upgrade(),
    }
}

/// Answers once the files, as they are now, have been judged.
pub async fn verdict(gateway: &Gateway) -> QueryResult {
    if !gateway.judge_files().await || !gateway.is_ready() {
        return Err(Rejection::for_now("the gateway is starting or stopping"));
    }
    // The new process reads the files anew, so its verdict is the one that counts.
    if gateway.is_upgrading() {
        return Err(Rejection::for_now("an upgrade is under way"));
    }
    json(&Verdict::new(gateway, &gateway.config.get()))
}
