//! `snigate check`

use super::flags::RunFlags;
use super::output::{CommandError, CommandResult, print, report};
use crate::controller::LoadRefusal;
use crate::manifest::diagnostic::Severity;
use crate::model::counted;

pub fn run(flags: RunFlags) -> CommandResult {
    let (routing, diagnostics) = match flags.load_offline(false) {
        // What `run` would skip is still wrong.
        Ok(resolved) => (resolved.history.routing, [resolved.diagnostics, resolved.skipped].concat()),
        Err(LoadRefusal(diagnostics)) => (Default::default(), diagnostics),
    };
    report(&diagnostics);
    let count = |severity| {
        diagnostics.iter().filter(|found| found.severity == severity).map(|found| found.count).sum()
    };
    let errors = count(Severity::Error);
    let warnings = count(Severity::Warning);
    let tally = format!("{}, {}", counted(errors, "error"), counted(warnings, "warning"));
    if errors > 0 || (flags.strict && warnings > 0) {
        print(format_args!("failed: {tally}\n"));
        return Err(CommandError::default());
    }
    let routes = counted(routing.routes.len(), "route");
    let ingresses = counted(routing.ingresses.len(), "ingress");
    print(format_args!("ok: {routes} on {ingresses}; {tally}\n"));
    Ok(())
}
