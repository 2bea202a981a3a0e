//! The command line: one file for each command.

mod check;
mod demo;
mod domain_flags;
mod explain;
mod flags;
mod identity;
mod run;
mod sidecar;
mod status;

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use crate::manifest::diagnostic::Diagnostic;

/// A TLS passthrough gateway: routes by SNI and ALPN, splices the bytes, never decrypts.
#[derive(Parser)]
#[command(
    name = "snigate",
    version,
    after_help = "Exit status: 0; 1 for a bad configuration, a failure or no match; 2 for usage."
)]
enum Command {
    /// Run the gateway
    Run(flags::RunFlags),
    /// Validate the configuration, and print every error and warning
    Check(check::CheckFlags),
    /// Say which route and rule a hello would take
    Explain(explain::ExplainFlags),
    /// Try it on loopback, with sample routes and backends
    Demo(demo::DemoFlags),
    /// Ask a running gateway how it is
    Status(status::StatusFlags),
    /// End TLS beside a plain-text workload
    Sidecar(sidecar::SidecarFlags),
    /// Issue an mTLS identity from the built-in CA
    Identity(identity::IdentityFlags),
    /// Print a JSON Schema of the manifests, for editors
    Schema,
    /// Print the CustomResourceDefinitions of Route and Domain
    #[cfg(feature = "kubernetes")]
    Crds,
    /// Print the completions for a shell
    Completions { shell: clap_complete::Shell },
}

/// Why a command exits with status 1. Empty where it has said so itself.
#[derive(Default)]
struct Failure(Vec<Diagnostic>);

impl From<Box<Diagnostic>> for Failure {
    fn from(diagnostic: Box<Diagnostic>) -> Self {
        Self(vec![*diagnostic])
    }
}

impl Failure {
    fn new(message: impl Into<String>, help: impl Into<String>) -> Self {
        Self(vec![Diagnostic::error(message, help)])
    }

    /// For an error of the system while `doing` something.
    fn system<E: Display>(doing: &str) -> impl FnOnce(E) -> Self {
        move |error| {
            Self::new(
                format!("can't {doing}: {error}"),
                "check the permissions and limits that snigate runs under",
            )
        }
    }
}

/// Runs the `snigate` command with this process's arguments.
pub fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Run(flags) => run::run(flags),
        Command::Check(flags) => check::run(flags),
        Command::Explain(flags) => explain::run(flags),
        Command::Demo(flags) => demo::run(flags),
        Command::Status(flags) => status::run(flags),
        Command::Sidecar(flags) => sidecar::run(flags),
        Command::Identity(flags) => identity::run(flags),
        Command::Schema => {
            print(format!("{:#}\n", crate::manifest::json_schema()));
            Ok(())
        }
        #[cfg(feature = "kubernetes")]
        Command::Crds => {
            print(crate::kubernetes::definitions());
            Ok(())
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "snigate", &mut script);
            print(String::from_utf8_lossy(&script));
            Ok(())
        }
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(Failure(diagnostics)) => {
            report(&diagnostics);
            ExitCode::FAILURE
        }
    }
}

/// Writes a result. Unlike `println!`, it doesn't panic when the reader has gone.
fn print(result: impl Display) {
    let _ = write!(io::stdout().lock(), "{result}");
}

fn report(diagnostics: &[Diagnostic]) {
    let mut stderr = io::BufWriter::new(io::stderr().lock());
    let _ = diagnostics.iter().try_for_each(|diagnostic| writeln!(stderr, "{diagnostic}"));
}
