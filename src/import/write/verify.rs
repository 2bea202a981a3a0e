//! Runs `check` on the output, and reports what it finds at the source's lines.

use std::path::Path;

use foldhash::HashSet;

use super::yaml::Yaml;
use crate::controller::{History, LoadRefusal, LoadSettings, resolve};
use crate::domain::store::ClaimRecord;
use crate::import::report::{Place, Report};
use crate::manifest::Options;
use crate::manifest::diagnostic::{Diagnostic, Location, Severity};
use crate::source::files::{OnError, Reader};

/// The places whose connections have to be refused. `fallback` is for an error that has no line.
pub fn check(yaml: &Yaml<'_>, fallback: Place, report: &Report) -> HashSet<Place> {
    let origins = |location: &Option<Location>| {
        let line =
            location.as_ref().and_then(|location| location.excerpt.as_ref()).map(|excerpt| excerpt.line);
        line.map(|line| yaml.origins_of(line)).filter(|places| !places.is_empty())
    };
    let mut faulty = HashSet::default();
    // Where names have been refused for a fault, a warning may be only of that.
    let is_whole = report.is_whole();
    for Diagnostic { severity, message, location, related, help, .. } in diagnostics(yaml.text()) {
        let own = origins(&location).unwrap_or(std::slice::from_ref(&fallback));
        match (severity, origins(&related)) {
            // A side door stands at the open way, and is related to the guarded one.
            (Severity::Error, Some(guarded)) if help.contains("`checksClient: true`") => {
                let reason = format!("the source has a hole, by way of {}: {message}", report.locate(own[0]));
                let help = format!(
                    "close it in the source and import again, or take `--partial` and write this rule by hand: {help}"
                );
                report.block(guarded[0], reason, help);
                faulty.extend(guarded);
            }
            (Severity::Error, _) => {
                report.block(own[0], format!("`snigate check` refuses what this becomes: {message}"), help);
                faulty.extend(own);
            }
            (Severity::Warning, _) if is_whole => {
                report.note(own[0], format!("`snigate check` warns of what this becomes: {message}"), help)
            }
            _ => {}
        }
    }
    faulty
}

fn diagnostics(text: &str) -> Vec<Diagnostic> {
    let path = Path::new("import.yaml");
    let manifests = Options::default();
    let files = Reader::new(path, manifests.clone(), OnError::Refuse)
        .inherit(vec![(path.into(), text.as_bytes().into())]);
    let settings =
        LoadSettings { manifests, on_error: OnError::Refuse, strict: false, platform_domain: None };
    match resolve(Some(&files), |_| Ok(()), &ClaimRecord::default(), &History::default(), &settings) {
        Ok(resolved) => resolved.diagnostics,
        Err(LoadRefusal(diagnostics)) => diagnostics,
    }
}
