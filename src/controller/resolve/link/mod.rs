//! Follows what manifests say of each other, and lowers them to the declared model.

mod backends;
mod directory;
mod ingresses;
mod lifting;
mod overlap;
mod owners;
mod report;
mod routes;
mod widening;

use self::backends::Backends;
use self::directory::Directory;
use self::ingresses::Ingresses;
use self::report::Report;
use self::widening::Restricted;
use crate::manifest::diagnostic::Diagnostic;
use crate::manifest::{self, ManifestFile, Options};
use crate::model::{Declared, Routing};

/// The result is whole only if neither the files nor the diagnostics given back hold an error.
/// `served` is what it would replace.
pub fn link(files: &[&ManifestFile], options: &Options, served: &Routing) -> (Declared, Vec<Diagnostic>) {
    let files = &files.iter().copied().chain(options.routes.as_deref()).collect::<Vec<_>>();
    let report = &mut Report::new(files);
    lifting::refuse_accidents(files, served, report);
    let deployments = files.iter().flat_map(|file| &file.deployments).map(|found| (&found.metadata, found));
    let mut backends = Backends::new(Directory::new("DeploymentConfig", deployments, report));
    let routes = files.iter().flat_map(|file| &file.routes).collect();
    let mut ingresses = Ingresses::new(files, options, Restricted::among(served, files), report);

    let mut routes = routes::lower(routes, &ingresses, &mut backends, report);
    let domains = owners::lower(files, &routes, &ingresses, &mut backends, report);
    routes.extend(ingresses.non_tls_routes(&mut backends, report));
    let endpoints = backends.finish(&ingresses.settings, report);

    let of_flags = options.routes.iter().flat_map(|file| file.diagnostics.clone()).collect();
    let diagnostics = [report.finish(), manifest::lint(files), of_flags].concat();
    (Declared { ingresses: ingresses.settings, routes, domains, endpoints }, diagnostics)
}
