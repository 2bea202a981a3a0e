//! Swaps a new configuration in, whole or not at all.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::Gateway;
use super::listeners::GRACE;
use crate::manifest::diagnostic::{Diagnostic, Severity};
use crate::model::Model;
use crate::route::Table;
use crate::source::{Loaded, Sink};
use crate::sys::task::locked;

/// `snigate check` shows them all; a log has to stay readable.
const LOGGED_DIAGNOSTICS: usize = 20;
/// A worker holds a table for microseconds. Waiting it out keeps the freeing off its thread.
const LONGEST_BORROW: Duration = Duration::from_millis(100);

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

impl Gateway {
    pub fn config_status(&self) -> Arc<ConfigStatus> {
        locked(&self.config).clone()
    }

    /// Gives the table that was replaced.
    fn serve(&self, model: Model) -> Result<Arc<Table>, Box<Diagnostic>> {
        let mut listeners = locked(&self.listeners);
        // Binding is the one step that can fail, so it comes before anything changes.
        let plan = listeners.prepare(model.listen_addrs())?;
        let pools = self.upstreams.update(&model);
        let table = self.table().succeeded_by(model, &pools, &self.stats, self.workers.len());
        let old = self.shared.table.swap(Arc::new(table));
        if listeners.commit(plan) {
            let listeners = self.listeners.clone();
            self.runtime.spawn(async move {
                tokio::time::sleep(GRACE).await;
                tokio::task::spawn_blocking(move || locked(&listeners).close_retired());
            });
        }
        Ok(old)
    }
}

impl Sink for Gateway {
    fn offer(&self, loaded: Loaded) -> bool {
        let (valid, routes) = (!loaded.has_errors(), loaded.model.routes.len());
        let Loaded { model, mut diagnostics, skipped, .. } = loaded;
        let old = valid.then(|| self.serve(model).map_err(|error| diagnostics.push(*error)).ok()).flatten();
        diagnostics.extend(skipped);
        let (errors, others): (Vec<_>, Vec<_>) = diagnostics.into_iter().partition(Diagnostic::is_error);

        let mut status = locked(&self.config);
        let config = Arc::make_mut(&mut status);
        let is_reload = config.generation > 0;
        self.stats.stale.store(!errors.is_empty(), Relaxed);
        if old.is_some() {
            config.generation += 1;
            config.loaded_at = Some(Timestamp::now());
            log(&others);
            if !errors.is_empty() {
                log(&errors);
                tracing::error!(
                    errors = errors.len(),
                    "the files with errors were skipped; their last good versions, if any, serve on"
                );
            }
            config.warnings =
                others.into_iter().filter(|found| found.severity == Severity::Warning).collect();
            tracing::info!(generation = config.generation, routes, "configuration loaded");
            self.stats.reloads_ok.fetch_add(is_reload.into(), Relaxed);
        } else if is_reload {
            log(&errors);
            tracing::error!(
                errors = errors.len(),
                generation = config.generation,
                "reload refused; the last good configuration serves on"
            );
            self.stats.reloads_failed.fetch_add(1, Relaxed);
        }
        config.failed_at = (!errors.is_empty()).then(Timestamp::now);
        config.errors = errors;
        drop(status);

        let Some(old) = old else { return false };
        let started = Instant::now();
        while Arc::strong_count(&old) > 1 && started.elapsed() < LONGEST_BORROW {
            std::thread::sleep(Duration::from_millis(1));
        }
        drop(old);
        self.stats.prune();
        true
    }

    fn stalled(&self, reason: Diagnostic) {
        tracing::warn!("the configuration is stale: {}", reason.one_line());
        let mut status = locked(&self.config);
        let config = Arc::make_mut(&mut status);
        (config.errors, config.failed_at) = (vec![reason], Some(Timestamp::now()));
        self.stats.stale.store(true, Relaxed);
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
