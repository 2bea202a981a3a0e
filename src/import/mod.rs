//! `snigate import`: another proxy's configuration as manifests.
//!
//! A reader for each proxy gives the neutral description in `proxy`, whose choices are the decisions of `logic`.
//! One writer turns that into manifests. All of them say in one report what becomes of each directive.

mod files;
mod format;
mod haproxy;
mod logic;
mod nginx;
mod proxy;
mod report;
mod sniproxy;
mod source;
mod write;

use self::files::Fallible;
pub use self::files::Files;
pub use self::format::Format;
pub use self::report::Report;
use self::source::Source;
use crate::manifest::diagnostic::Diagnostic;

pub struct Options<'a> {
    pub format: Option<Format>,
    /// Whether manifests are wanted even if something that bears on traffic is left behind.
    pub is_partial: bool,
    /// The variables that HAProxy's file may use.
    pub environment: &'a dyn Fn(&str) -> Option<String>,
}

pub struct Import {
    pub format: Format,
    /// They pass `check`.
    pub manifests: Option<String>,
    pub report: Report,
}

pub fn import(files: Files, options: &Options<'_>) -> Fallible<Import> {
    if files.main.text.trim().is_empty() {
        let help = "if it was saved from `nginx -T`, run that as root and see that it succeeds";
        return Err(Diagnostic::error("the file is empty", help).in_file(&files.main.path).into());
    }
    let format = options.format.map_or_else(|| Format::of(&files.main), Ok)?;
    let source = Source::new(files);
    let listeners = match format {
        Format::Nginx => nginx::read(&source)?,
        Format::Haproxy => haproxy::read(&source, options.environment)?,
        Format::Sniproxy => sniproxy::read(&source)?,
    };
    let manifests = write::write(listeners, options.is_partial, &source);
    if source.solver.is_exhausted() {
        let message =
            "the source has more combinations of names, patterns and clients than the import's limit";
        let help = "import it in parts, or write patterns as names and wildcards";
        return Err(Diagnostic::error(message, help).in_file(&source.files.main.path).into());
    }
    Ok(Import { format, manifests, report: source.report })
}
