//! Swaps a new configuration in, whole or not at all.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::listeners::GRACE;
use super::{Gateway, Table};
use crate::manifest::{Diagnostic, Severity};
use crate::model::Model;
use crate::source::{Loaded, Sink};
use crate::task::locked;

/// `snigate check` shows them all; a log has to stay readable.
const LOGGED_DIAGNOSTICS: usize = 20;
/// A worker holds a table for microseconds. Waiting it out keeps the freeing off its thread.
const LONGEST_BORROW: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct ConfigStatus {
    /// How many configurations have been served.
    pub generation: u64,
    /// Why what the source holds is not what is served.
    pub errors: Vec<Diagnostic>,
}

impl Gateway {
    /// Why the last configuration offered was refused.
    pub fn config_errors(&self) -> Vec<Diagnostic> {
        locked(&self.config).errors.clone()
    }

    /// Gives the table that was replaced.
    fn serve(&self, model: Model) -> Result<Arc<Table>, Box<Diagnostic>> {
        let mut listeners = locked(&self.listeners);
        // Binding is the one step that can fail, so it comes before anything changes.
        let plan = listeners.prepare(model.listen_addrs())?;
        let pools = self.upstreams.update(&model);
        let old = self.shared.table.swap(Arc::new(Table::compile(model, &pools, &self.stats)));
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
        let Loaded { model, mut diagnostics } = loaded;
        let old = valid.then(|| self.serve(model).map_err(|error| diagnostics.push(*error)).ok()).flatten();
        let (errors, others): (Vec<_>, Vec<_>) = diagnostics.into_iter().partition(Diagnostic::is_error);

        let mut config = locked(&self.config);
        let is_reload = config.generation > 0;
        self.stats.stale.store(!errors.is_empty(), Relaxed);
        if old.is_some() {
            config.generation += 1;
            log(&others);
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
        config.errors = errors;
        drop(config);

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
        locked(&self.config).errors = vec![reason];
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
