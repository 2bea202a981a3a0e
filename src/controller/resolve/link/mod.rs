//! Follows what manifests say of each other, and lowers them to the declared model. The result depends on the files
//! alone, so a start, a reload, an upgrade and `check` agree.

mod backends;
mod by_name;
mod clashes;
mod directory;
mod doors;
mod ingresses;
mod owners;
mod routes;

use self::backends::Backends;
use self::directory::{Directory, Report};
pub use self::doors::RulePlaces;
use self::ingresses::Ingresses;
use crate::manifest::diagnostic::Diagnostic;
use crate::manifest::{ManifestFile, Options};
use crate::model::Declared;

/// The result is whole only if neither the files nor the diagnostics given back hold an error.
pub fn link(files: &[&ManifestFile], options: &Options) -> (Declared, Vec<Diagnostic>) {
    let files = &files.iter().copied().chain(options.routes.as_deref()).collect::<Vec<_>>();
    let mut whole = Report::new(files);
    let report = &mut whole;
    let has_own_rules =
        |file: &ManifestFile| file.ingresses.iter().any(|ingress| !ingress.spec.rules.is_empty());
    let is_idle =
        |file: &ManifestFile| file.routes.is_empty() && file.domains.is_empty() && !has_own_rules(file);
    if files.iter().all(|file| is_idle(file) && !file.has_errors()) {
        let help = "add a TlsRoute or a HostMap; until then every connection is refused";
        report.findings.push(Diagnostic::warning("the configuration has no routes", help));
    }

    let deployments = files.iter().flat_map(|file| &file.deployments).map(|found| (&found.metadata, found));
    let mut backends = Backends::new(Directory::new("DeploymentConfig", deployments, report));
    let ingresses = Ingresses::new(files, options, report);
    let mut routes = routes::lower(files, &ingresses, &mut backends, report);
    let domains = owners::lower(files, &ingresses, &mut backends, report);
    routes.extend(ingresses.own_routes(&mut backends, report));
    let endpoints = backends.finish(&ingresses.settings, report);
    let mut declared = Declared { ingresses: ingresses.settings, routes, domains, endpoints };

    // With a rule or a guard missing, what is said of who can reach a name would mislead.
    if report.findings.errors() == 0 && !files.iter().any(|file| file.has_errors()) {
        doors::refuse_bypassed_guards(&mut declared, files, report);
    }
    (declared, whole.findings.finish(None))
}
