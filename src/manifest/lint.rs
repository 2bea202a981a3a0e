//! The warnings that only all files together can give.

use super::diagnostic::Diagnostic;
use super::file::ManifestFile;

/// Runs at every reload, so it is linear in the number of manifests.
pub fn lint(files: &[&ManifestFile]) -> Vec<Diagnostic> {
    let mut warnings = Vec::new();
    if files.iter().all(|file| file.routes.is_empty() && file.domains.is_empty() && !file.has_errors()) {
        let help = "add a TlsRoute; until then every connection is refused";
        warnings.push(Diagnostic::warning("the configuration has no routes", help));
    }
    warnings
}
