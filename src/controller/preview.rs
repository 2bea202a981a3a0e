//! What a gateway would serve from the cluster as it is now, for `check` and `explain`.

use super::resolve::{History, Refusal, Resolved, Settings, resolve};
use crate::domain::store::Record;
use crate::manifest::diagnostic::Diagnostic;
use crate::model::Declared;
use crate::source::ClusterSettings;
use crate::source::files::Snapshot;
use crate::source::kubernetes::Kubernetes;

/// What would be said in objects' status is among its warnings. Ports and privileges are taken to be there.
pub fn preview_cluster(
    cluster: ClusterSettings,
    files: Option<&Snapshot>,
    settings: &Settings,
) -> Result<Resolved, Refusal> {
    let cluster = ClusterSettings { can_dial_transparently: true, strict: settings.strict, ..cluster };
    let cluster =
        Kubernetes::read_once(cluster).map_err(|error| Diagnostic::error(error.to_string(), error.help()))?;
    let mut verdicts = None;
    let declare = |declared: &mut Declared| {
        verdicts = cluster.declare(declared, &|_| Ok(()));
        Ok(())
    };
    let mut resolved = resolve(files, declare, &Record::default(), &History::default(), settings)?;
    if let Some(verdicts) = &mut verdicts {
        verdicts.settle(&resolved.history.routing);
        resolved.diagnostics.extend(verdicts.warnings());
    }
    Ok(resolved)
}
