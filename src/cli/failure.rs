//! How a command fails, and how it prints.

use std::fmt::Display;
use std::io::{self, Write};

use crate::manifest::diagnostic::Diagnostic;

/// Why a command exits with status 1. Empty where the command has printed the cause itself.
#[derive(Default)]
pub struct Failure(pub Vec<Diagnostic>);

impl<E: Into<Diagnostic>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self(vec![error.into()])
    }
}

impl Failure {
    pub fn new(message: impl Into<String>, help: impl Into<String>) -> Self {
        Self(vec![Diagnostic::error(message, help)])
    }

    /// For an error of the system while `doing` something.
    pub fn system<E: Display>(doing: &str) -> impl FnOnce(E) -> Self {
        move |error| {
            Self::new(
                format!("can't {doing}: {error}"),
                "check the permissions and limits that snigate runs under",
            )
        }
    }
}

/// Writes a result. Unlike `println!`, it doesn't panic when the reader has gone.
pub fn print(result: impl Display) {
    let _ = write!(io::stdout().lock(), "{result}");
}

pub fn report(diagnostics: &[Diagnostic]) {
    let mut stderr = io::BufWriter::new(io::stderr().lock());
    let _ = diagnostics.iter().try_for_each(|diagnostic| writeln!(stderr, "{diagnostic}"));
}
