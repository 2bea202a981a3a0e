//! The life of one reload: sources, resolve, compile, apply. It is served whole or not at all.

use std::cell::Cell;
use std::sync::Arc;

use super::gateway::Gateway;
use super::ledger::Ledger;
use super::resolve::{History, Refusal, Resolved, Settings, resolve};
use super::served::Served;
use crate::dataplane::{Plan, Retired};
use crate::manifest::diagnostic::Diagnostic;
use crate::model::{Declared, Endpoints, Routing};
use crate::route::Table;
use crate::source::files::Snapshot;
use crate::source::kubernetes::{Kubernetes, Verdicts};
use crate::sys;
use crate::telemetry::Stats;
use crate::upstream::Upstreams;

pub struct Controller {
    pub gateway: Arc<Gateway>,
    pub settings: Settings,
    pub cluster: Option<Kubernetes>,
    pub ledger: Ledger,
    pub history: History,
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
    pub replaced: Arc<Served>,
}

impl Controller {
    pub fn reload(&mut self, files: Option<&Snapshot>) -> Result<Applied, Refusal> {
        let gateway = self.gateway.clone();
        let Gateway { dataplane, upstreams, stats, .. } = &*gateway;

        let (mut resolved, verdicts) = self.resolve(files)?;
        require_privileges(&resolved.history.routing)?;
        // Binding and recording are the last steps that can fail, so they come before anything changes.
        let listeners = dataplane.bind(&resolved.history.routing.ingresses)?;
        // A host is on record as enforced before it is served, so that no crash can forget it.
        let has_domains = resolved.history.versions.values().any(|version| !version.file.domains.is_empty());
        self.ledger.commit(std::mem::take(&mut resolved.record), has_domains).map_err(|error| *error)?;
        let compiled = compile(&mut resolved, &dataplane.table(), upstreams, stats, dataplane.workers());
        let applied = self.apply(resolved, compiled, listeners);

        if let (Some(cluster), Some(mut verdicts)) = (&self.cluster, verdicts) {
            verdicts.settle(&self.history.routing);
            cluster.publish(verdicts);
        }
        Ok(applied)
    }

    /// Serves what EndpointSlices say now, and leaves all else as it is. Gives what that replaced, if anything did.
    pub fn reload_endpoints(&mut self) -> Option<Arc<Served>> {
        let Gateway { upstreams, config, .. } = &*self.gateway;
        let served = config.served();
        let endpoints = Arc::new(self.cluster.as_ref()?.new_endpoints(&served.endpoints)?);
        upstreams.set_endpoints(endpoints.clone());
        Some(config.serve(Served {
            routing: served.routing.clone(),
            endpoints,
            domains: served.domains.clone(),
        }))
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
        let Resolved { history, endpoints, domains, diagnostics, skipped, .. } = resolved;
        let Gateway { dataplane, upstreams, config, .. } = &*self.gateway;
        let (retired, has_changed) = match compiled {
            Compiled::Table(table) => (Some(dataplane.serve(*table)), true),
            Compiled::Endpoints(endpoints) => {
                (None, upstreams.set_endpoints(endpoints) || domains != config.served().domains)
            }
        };
        dataplane.listen(listeners);
        let table = dataplane.table();
        self.gateway.domains.assign(&domains, |domain| table.workload(domain));
        let replaced = config.serve(Served { routing: table.routing.clone(), endpoints, domains });
        self.history = history;
        Applied { routes: table.routing.routes.len(), has_changed, diagnostics, skipped, retired, replaced }
    }
}

fn require_privileges(routing: &Routing) -> Result<(), Refusal> {
    let Some(destination) = routing.destinations().find(|destination| destination.backend.transparent) else {
        return Ok(());
    };
    sys::check_transparency().map_err(|error| {
        let message = format!(
            "`{}` is `transparent`, and this process may not dial from a client's address: {error}",
            destination.backend.id
        );
        Diagnostic::error(message, "that needs Linux and the capability CAP_NET_ADMIN").into()
    })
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

/// The least that has to change.
pub enum Compiled {
    Table(Box<Table>),
    /// The table being served stays, and its pools get these.
    Endpoints(Arc<Endpoints>),
}

pub fn compile(
    resolved: &mut Resolved,
    served: &Table,
    upstreams: &Upstreams,
    stats: &Stats,
    workers: usize,
) -> Compiled {
    let routing = &mut resolved.history.routing;
    let endpoints = resolved.endpoints.clone();
    if *routing == served.routing {
        // One copy is enough.
        *routing = served.routing.clone();
        return Compiled::Endpoints(endpoints);
    }
    let pools = upstreams.pools_for(routing, endpoints);
    Compiled::Table(Box::new(served.succeeded_by(routing.clone(), &pools, stats, workers)))
}
