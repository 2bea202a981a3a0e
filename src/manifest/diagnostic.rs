//! Errors and warnings, shown as a compiler shows them.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use crate::model::{Shown, counted, is_invisible};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    Error,
    Warning,
    Note,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Diagnostic {
    pub severity: Severity,
    pub message: String,
    pub location: Option<Location>,
    /// The other party to a conflict.
    pub related: Option<Location>,
    /// How to fix it.
    pub help: String,
    /// The name that a reference failed to find.
    pub missing: Option<String>,
    /// How many diagnostics it stands for: more than itself where those were left out.
    pub count: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Location {
    pub path: Arc<Path>,
    pub excerpt: Option<Excerpt>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Excerpt {
    /// From 1, as is `column`.
    pub line: usize,
    pub column: usize,
    /// The line in three parts, of which the middle one is at fault. Another program's lines are never quoted.
    pub parts: Option<[String; 3]>,
}

impl Diagnostic {
    pub fn new(severity: Severity, message: impl Into<String>, help: impl Into<String>) -> Self {
        let message = message.into();
        Self { severity, message, location: None, related: None, help: help.into(), missing: None, count: 1 }
    }

    pub fn error(message: impl Into<String>, help: impl Into<String>) -> Self {
        Self::new(Severity::Error, message, help)
    }

    pub fn warning(message: impl Into<String>, help: impl Into<String>) -> Self {
        Self::new(Severity::Warning, message, help)
    }

    pub fn at(self, location: Location) -> Self {
        Self { location: Some(location), ..self }
    }

    pub fn in_file(self, path: &Path) -> Self {
        self.at(Location { path: path.into(), excerpt: None })
    }

    pub fn against(self, related: Location) -> Self {
        Self { related: Some(related), ..self }
    }

    pub fn path(&self) -> Option<&Arc<Path>> {
        self.location.as_ref().map(|location| &location.path)
    }

    pub fn is_error(&self) -> bool {
        self.severity == Severity::Error
    }

    /// The form for logs and `/status`.
    pub fn one_line(&self) -> String {
        let location = self.location.as_ref().map(|location| format!("{location}: ")).unwrap_or_default();
        let related =
            self.related.as_ref().map(|related| format!(" (the other is at {related})")).unwrap_or_default();
        format!("{location}{}{related}; {}", self.message, self.help)
    }
}

/// Keeps diagnostics up to a bound, and counts the rest.
pub struct Findings {
    kept: Vec<Diagnostic>,
    /// By [`Severity`], so that a flood of warnings can't hide an error.
    counts: [usize; 3],
    most: usize,
}

impl Findings {
    /// It keeps the first of each severity whatever the bound.
    pub fn up_to(most: usize) -> Self {
        Self { kept: Vec::new(), counts: [0; 3], most: most.max(1) }
    }

    pub fn push(&mut self, diagnostic: Diagnostic) {
        self.push_with(diagnostic.severity, || diagnostic);
    }

    /// Makes the diagnostic only if it is kept.
    pub fn push_with(&mut self, severity: Severity, make: impl FnOnce() -> Diagnostic) {
        self.counts[severity as usize] += 1;
        if self.counts[severity as usize] <= self.most {
            self.kept.push(make());
        }
    }

    /// Of every severity, kept or not.
    pub fn count(&self) -> usize {
        self.counts.iter().sum()
    }

    pub fn errors(&self) -> usize {
        self.counts[Severity::Error as usize]
    }

    /// The findings that were kept, and a count each of the errors and the warnings past the limit.
    pub fn finish(mut self, path: Option<&Arc<Path>>) -> Vec<Diagnostic> {
        for (severity, noun) in [(Severity::Error, "more error"), (Severity::Warning, "more warning")] {
            if let count @ 1.. = self.counts[severity as usize].saturating_sub(self.most) {
                let message = format!("{}, not shown", counted(count, noun));
                self.kept.push(Diagnostic {
                    location: path.map(|path| Location { path: path.clone(), excerpt: None }),
                    count,
                    ..Diagnostic::new(severity, message, "fix the others first")
                });
            }
        }
        self.kept
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let severity = match self.severity {
            Severity::Error => "error",
            Severity::Warning => "warning",
            Severity::Note => "note",
        };
        writeln!(f, "{severity}: {}", self.message)?;
        let excerpts = self.location.iter().chain(&self.related).flat_map(|location| &location.excerpt);
        let last_line = excerpts.map(|excerpt| excerpt.line).max();
        let width = last_line.unwrap_or(1).to_string().len();
        for (location, arrow, marker) in [(&self.location, "-->", "^"), (&self.related, ":::", "-")] {
            let Some(location) = location else { continue };
            writeln!(f, "{:width$}{arrow} {location}", "")?;
            if let Some(Excerpt { line, parts: Some(parts), .. }) = &location.excerpt {
                let [before, fault, after] = parts.each_ref().map(|part| printable(part));
                let indent = before.chars().count();
                let markers = marker.repeat(fault.chars().count().max(1));
                writeln!(f, "{:width$} |", "")?;
                writeln!(f, "{line:width$} | {before}{fault}{after}")?;
                writeln!(f, "{:width$} | {:indent$}{markers}", "", "")?;
            }
        }
        writeln!(f, "{:width$} = help: {}", "", self.help)
    }
}

impl Location {
    /// The line that is at fault, if it may be shown.
    pub fn quote(&self) -> Option<String> {
        Some(self.excerpt.as_ref()?.parts.as_ref()?.concat())
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Shown(&self.path.to_string_lossy()).fmt(f)?;
        self.excerpt.iter().try_for_each(|excerpt| write!(f, ":{}:{}", excerpt.line, excerpt.column))
    }
}

/// One visible character for each character, so that the markers line up.
fn printable(text: &str) -> String {
    let visible = |c| match c {
        '\t' => '→',
        c if is_invisible(c) => '\u{fffd}',
        c => c,
    };
    text.chars().map(visible).collect()
}
