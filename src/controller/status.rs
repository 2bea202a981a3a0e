//! Publishes what is being served, and how each reload went: in the log, the metrics and `/status`.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arc_swap::ArcSwap;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::domain::store::{ClaimRecord, StoredRecord};
use crate::manifest::diagnostic::{Diagnostic, Location, Severity};
use crate::model::{Claim, Domain, Endpoints, Routing};
use crate::telemetry::Stats;
use crate::view::{Loaded, Summary};

/// `snigate check` shows them all; a log has to stay readable.
const LOGGED_DIAGNOSTICS: usize = 20;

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
        ClaimRecord::default().succeeded_by(&self.domains, |_| 0).to_stored()
    }
}

/// The flags of `run` that bear on what files come to, as they are written. With these and [`Served`], another
/// process can preview a reload.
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

#[derive(Clone, Default)]
pub struct ConfigStatus {
    /// How many configurations have been served.
    pub generation: u64,
    /// Why what the source holds is not what is served.
    pub errors: Vec<Diagnostic>,
    /// The warnings of the configuration being served.
    pub warnings: Vec<Diagnostic>,
    pub loaded_at: Option<Timestamp>,
    pub failed_at: Option<Timestamp>,
}

impl ConfigStatus {
    /// How many errors, and how many warnings, the admin address gives in full.
    pub const SHOWN: usize = 50;

    pub fn error_text(&self) -> Option<String> {
        let mut errors: Vec<String> = self.errors.iter().take(Self::SHOWN).map(ToString::to_string).collect();
        if self.errors.len() > Self::SHOWN {
            errors.push(format!("and {} more\n", self.errors.len() - Self::SHOWN));
        }
        (!errors.is_empty()).then(|| errors.join("\n"))
    }
}

/// The controller writes it, and anyone reads it.
pub struct Published {
    status: ArcSwap<ConfigStatus>,
    served: ArcSwap<Served>,
    stats: Arc<Stats>,
}

impl Published {
    pub(super) fn new(stats: Arc<Stats>) -> Self {
        Self { status: ArcSwap::default(), served: ArcSwap::default(), stats }
    }

    pub fn get(&self) -> Arc<ConfigStatus> {
        self.status.load_full()
    }

    pub fn served(&self) -> Arc<Served> {
        self.served.load_full()
    }

    /// Gives what was served until now.
    pub(super) fn serve(&self, served: Served) -> Arc<Served> {
        self.served.swap(Arc::new(served))
    }

    /// Call it after [`Self::loaded`], so that nobody waits for the comparison.
    pub(super) fn log_changes(&self, replaced: Arc<Served>) {
        let generation = self.get().generation;
        if generation > 1
            && tracing::enabled!(tracing::Level::INFO)
            && let Some(summary) = Summary::new(replaced.loaded(), self.served().loaded())
        {
            tracing::info!(generation, "configuration changed: {summary}");
        }
    }

    /// Records a change of endpoints alone. That counts as a reload, and keeps the warnings and errors.
    pub(super) fn serve_endpoints(&self, served: Served) {
        let replaced = self.serve(served);
        let mut status = ConfigStatus::clone(&self.get());
        status.generation += 1;
        status.loaded_at = Some(Timestamp::now());
        self.status.store(status.into());
        self.stats.reloads_ok.fetch_add(1, Relaxed);
        self.log_changes(replaced);
    }

    /// `errors` are those of the files that were left out, or kept as they were.
    pub(super) fn loaded(&self, mut diagnostics: Vec<Diagnostic>, errors: Vec<Diagnostic>) {
        let generation = self.get().generation + 1;
        log(&diagnostics);
        if !errors.is_empty() {
            log(&errors);
            tracing::error!(
                errors = errors.len(),
                "the files with errors were skipped; their last good versions, if any, serve on"
            );
        }
        tracing::info!(generation, routes = self.served().routing.routes.len(), "configuration loaded");
        diagnostics.retain(|found| found.severity == Severity::Warning);
        let loaded_at = Some(Timestamp::now());
        let status = ConfigStatus { generation, warnings: diagnostics, loaded_at, ..ConfigStatus::default() };
        self.publish(status, errors);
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
        let failed_at = is_stale.then(Timestamp::now);
        self.status.store(Arc::new(ConfigStatus { failed_at, errors, ..status }));
        self.stats.stale.store(is_stale, Relaxed);
    }
}

fn log(diagnostics: &[Diagnostic]) {
    for diagnostic in diagnostics.iter().take(LOGGED_DIAGNOSTICS) {
        let line = diagnostic.location.as_ref().and_then(Location::quote);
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
