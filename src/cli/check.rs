//! `snigate check`

use super::flags::RunFlags;
use super::{Failure, print, report};
use crate::manifest::diagnostic::Severity;
use crate::model::text::counted;

#[derive(clap::Args)]
pub struct CheckFlags {
    /// Fail on warnings too
    #[arg(long, env = "SNIGATE_STRICT", value_parser = clap::builder::BoolishValueParser::new())]
    strict: bool,

    #[command(flatten)]
    run: RunFlags,
}

pub fn run(flags: CheckFlags) -> Result<(), Failure> {
    let mut loaded = flags.run.load_offline();
    // What `run` would skip is still wrong.
    loaded.diagnostics.append(&mut loaded.skipped);
    report(&loaded.diagnostics);
    let count = |severity| {
        loaded
            .diagnostics
            .iter()
            .filter(|diagnostic| diagnostic.severity == severity)
            .map(|diagnostic| diagnostic.count)
            .sum()
    };
    let (errors, warnings) = (count(Severity::Error), count(Severity::Warning));
    let tally = format!("{}, {}", counted(errors, "error"), counted(warnings, "warning"));
    if errors > 0 || (flags.strict && warnings > 0) {
        print(format_args!("failed: {tally}\n"));
        return Err(Failure::default());
    }
    let (routes, ingresses) =
        (counted(loaded.model.routes.len(), "route"), counted(loaded.model.ingresses.len(), "ingress"));
    print(format_args!("ok: {routes} on {ingresses}; {tally}\n"));
    Ok(())
}
