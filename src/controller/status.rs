//! Tells how each reload went: in the log, the metrics and `/status`.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arc_swap::ArcSwap;
use jiff::Timestamp;

use crate::manifest::diagnostic::{Diagnostic, Severity};
use crate::telemetry::Stats;

/// `snigate check` shows them all; a log has to stay readable.
const LOGGED_DIAGNOSTICS: usize = 20;

#[derive(Clone, Default)]
pub struct ConfigStatus {
    /// How many configurations have been served.
    pub generation: u64,
    /// Why what the source holds is not what is served.
    pub errors: Vec<Diagnostic>,
    /// Those of the configuration being served.
    pub warnings: Vec<Diagnostic>,
    pub loaded_at: Option<Timestamp>,
    pub failed_at: Option<Timestamp>,
}

/// The controller writes it, and anyone reads it.
pub struct Published {
    status: ArcSwap<ConfigStatus>,
    stats: Arc<Stats>,
}

impl Published {
    pub(super) fn new(stats: Arc<Stats>) -> Self {
        Self { status: ArcSwap::default(), stats }
    }

    pub fn get(&self) -> Arc<ConfigStatus> {
        self.status.load_full()
    }

    /// `errors` are those of the files that were left out, or kept as they were.
    pub(super) fn loaded(&self, routes: usize, mut diagnostics: Vec<Diagnostic>, errors: Vec<Diagnostic>) {
        let generation = self.get().generation + 1;
        log(&diagnostics);
        if !errors.is_empty() {
            log(&errors);
            tracing::error!(
                errors = errors.len(),
                "the files with errors were skipped; their last good versions, if any, serve on"
            );
        }
        tracing::info!(generation, routes, "configuration loaded");
        diagnostics.retain(|found| found.severity == Severity::Warning);
        let loaded_at = Some(Timestamp::now());
        self.publish(
            ConfigStatus { generation, warnings: diagnostics, loaded_at, ..ConfigStatus::default() },
            errors,
        );
        self.stats.reloads_ok.fetch_add((generation > 1).into(), Relaxed);
    }

    pub(super) fn refused(&self, errors: Vec<Diagnostic>) {
        let status = ConfigStatus::clone(&self.get());
        log(&errors);
        tracing::error!(
            errors = errors.len(),
            generation = status.generation,
            "reload refused; the last good configuration serves on"
        );
        self.publish(status, errors);
        self.stats.reloads_failed.fetch_add(1, Relaxed);
    }

    /// The files can't be read at present.
    pub(super) fn stalled(&self, reason: Diagnostic) {
        tracing::warn!("the configuration is stale: {}", reason.one_line());
        self.publish(ConfigStatus::clone(&self.get()), vec![reason]);
    }

    fn publish(&self, status: ConfigStatus, errors: Vec<Diagnostic>) {
        let is_stale = !errors.is_empty();
        self.status.store(Arc::new(ConfigStatus {
            failed_at: is_stale.then(Timestamp::now),
            errors,
            ..status
        }));
        self.stats.stale.store(is_stale, Relaxed);
    }
}

fn log(diagnostics: &[Diagnostic]) {
    for diagnostic in diagnostics.iter().take(LOGGED_DIAGNOSTICS) {
        let excerpt = diagnostic.location.as_ref().and_then(|location| location.excerpt.as_ref());
        let line = excerpt.map(|excerpt| excerpt.parts.concat());
        let line = line.as_deref().map(str::trim);
        match diagnostic.severity {
            Severity::Error => tracing::error!(line, "{}", diagnostic.one_line()),
            Severity::Warning => tracing::warn!(line, "{}", diagnostic.one_line()),
            Severity::Note => tracing::info!("{}", diagnostic.one_line()),
        }
    }
    if diagnostics.len() > LOGGED_DIAGNOSTICS {
        tracing::warn!("and {} more; `snigate check` shows them all", diagnostics.len() - LOGGED_DIAGNOSTICS);
    }
}
