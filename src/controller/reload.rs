//! The life of one reload: sources, resolve, compile, apply. It is served whole or not at all.

use std::cell::Cell;
use std::sync::Arc;

use super::compile::{Compiled, compile};
use super::gateway::Gateway;
use super::ledger::Ledger;
use super::resolve::{History, Refusal, Resolved, Settings, resolve};
use crate::dataplane::{Plan, Retired};
use crate::manifest::diagnostic::Diagnostic;
use crate::model::{Claim, Declared, Domain};
use crate::source::files::Snapshot;
use crate::source::kubernetes::{Kubernetes, Verdicts};

pub struct Controller {
    pub gateway: Arc<Gateway>,
    pub settings: Settings,
    pub cluster: Option<Kubernetes>,
    pub ledger: Ledger,
    pub history: History,
    pub domains: Vec<(Domain, Claim)>,
    /// A port that a Gateway wants couldn't be had.
    pub lacks_port: Cell<bool>,
}

/// A reload that is being served.
pub struct Applied {
    pub routes: usize,
    /// False if it left the table, the endpoints and the Domains as they were.
    pub has_changed: bool,
    pub diagnostics: Vec<Diagnostic>,
    pub skipped: Vec<Diagnostic>,
    /// Freeing a large table takes a while, so it can wait until the reload has been told of.
    pub retired: Option<Retired>,
}

impl Controller {
    pub fn reload(&mut self, files: Option<&Snapshot>) -> Result<Applied, Refusal> {
        let gateway = self.gateway.clone();
        let Gateway { dataplane, upstreams, stats, .. } = &*gateway;

        let (mut resolved, verdicts) = self.resolve(files)?;
        // Binding is the last step that can fail, so it comes before anything changes.
        let listeners = dataplane.bind(resolved.history.routing.listen_addrs())?;
        let compiled = compile(&mut resolved, &dataplane.table(), upstreams, stats, dataplane.workers());
        let applied = self.apply(resolved, compiled, listeners);

        if let (Some(cluster), Some(verdicts)) = (&self.cluster, verdicts) {
            cluster.publish(verdicts);
        }
        Ok(applied)
    }

    fn resolve(&mut self, files: Option<&Snapshot>) -> Result<(Resolved, Option<Verdicts>), Refusal> {
        let mut verdicts = None;
        let add_cluster = |declared: &mut Declared| {
            let Some(cluster) = &self.cluster else { return Ok(()) };
            if !declared.domains.is_empty() {
                return Err(domains_in_files(files));
            }
            // A port that can't be had fails its listeners alone, and not the whole table.
            self.lacks_port.set(false);
            let can_listen =
                |addr| self.gateway.dataplane.can_listen(addr).inspect_err(|_| self.lacks_port.set(true));
            let unlisted = || Diagnostic::error("the cluster hasn't been read whole", "check the API server");
            verdicts = Some(cluster.declare(declared, &can_listen).ok_or_else(unlisted)?);
            Ok(())
        };
        let resolved = resolve(files, add_cluster, self.ledger.read(), &self.history, &self.settings)?;
        Ok((resolved, verdicts))
    }

    fn apply(&mut self, resolved: Resolved, compiled: Compiled, listeners: Plan) -> Applied {
        let Resolved { history, domains, record, diagnostics, skipped, .. } = resolved;
        let Gateway { dataplane, upstreams, .. } = &*self.gateway;
        // A host is on record as enforced before it is served, so that no crash can forget it.
        self.ledger.commit(record, history.versions.values().any(|version| !version.file.domains.is_empty()));
        let (retired, has_changed) = match compiled {
            Compiled::Table(table) => (Some(dataplane.serve(*table)), true),
            Compiled::Endpoints(endpoints) => {
                (None, upstreams.set_endpoints(endpoints) || domains != self.domains)
            }
        };
        dataplane.listen(listeners);
        let table = dataplane.table();
        self.gateway.domains.assign(&domains, |domain| table.workload(domain));
        (self.history, self.domains) = (history, domains);
        Applied { routes: table.routing.routes.len(), has_changed, diagnostics, skipped, retired }
    }
}

fn domains_in_files(files: Option<&Snapshot>) -> Refusal {
    let domains =
        files.iter().flat_map(|snapshot| snapshot.files.values()).flat_map(|version| &version.file.domains);
    let error = Diagnostic::error(
        "with `--kubernetes`, Domains are custom resources",
        "apply this manifest to the cluster instead",
    );
    let errors: Vec<_> =
        domains.map(|domain| error.clone().at(domain.metadata.name.place.locate())).collect();
    Refusal(if errors.is_empty() { vec![error] } else { errors })
}
