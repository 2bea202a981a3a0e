//! The command line: one file for each command.

mod admin_client;
mod check;
mod connections;
mod demo;
mod diff;
mod domain_flags;
mod explain;
mod flags;
mod identity;
mod import;
mod output;
mod presence;
mod run;
mod sidecar;
mod status;
mod wait;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};

use self::output::{CommandError, CommandResult, print, report};
use crate::sys::systemd;

/// The flags that decide which configuration is loaded.
const LOADING: [&str; 5] = ["config", "route", "scope", "listen", "strict"];
const THE_REST: &str = "Other flags of `run`, accepted so that one set of arguments serves both";

/// A TLS passthrough gateway: routes by SNI and ALPN, splices the bytes, never decrypts.
#[derive(Parser)]
#[command(
    name = "snigate",
    version,
    after_help = "Exit status: 0; 1 for a bad configuration, a failure or no match; 2 for usage; 101 for a bug."
)]
enum Command {
    /// Run the gateway
    Run(flags::RunFlags),
    /// Validate the configuration, and print every error and warning
    Check(flags::RunFlags),
    /// Say which route and rule a hello would take
    Explain(explain::ExplainFlags),
    /// Say what files would change, against the running gateway or other files
    Diff(diff::DiffFlags),
    /// Print manifests that do what a file of nginx, HAProxy or sniproxy does
    Import(import::ImportFlags),
    /// Try it on loopback, with sample routes and backends
    Demo(demo::DemoFlags),
    /// Ask a running gateway how it is
    Status(status::StatusFlags),
    /// Wait until a running gateway has judged its files as they are now
    Wait(wait::WaitFlags),
    /// List, count or cut a running gateway's open connections
    Connections(connections::ConnectionsFlags),
    /// End TLS beside a plain-text workload
    Sidecar(sidecar::SidecarFlags),
    /// Issue an mTLS identity from the built-in CA
    Identity(identity::IdentityFlags),
    /// Print a JSON Schema of the manifests, for editors
    Schema,
    /// Print the CustomResourceDefinitions of Route and Domain
    #[cfg(feature = "kubernetes")]
    Crds {
        /// Print those of the three policies instead
        #[arg(long)]
        policies: bool,
    },
    /// Print the completions for a shell
    Completions { shell: clap_complete::Shell },
    #[command(name = systemd::STAND_IN_COMMAND, hide = true)]
    StandIn,
}

/// Runs the `snigate` command with this process's arguments.
pub fn main() -> ExitCode {
    crate::sys::survive_file_size_limit();
    let Err(CommandError(diagnostics)) = execute(parse_arguments()) else { return ExitCode::SUCCESS };
    report(&diagnostics);
    ExitCode::FAILURE
}

fn execute(command: Command) -> CommandResult {
    match command {
        Command::Run(flags) => run::run(flags)?,
        Command::Check(flags) => check::run(flags)?,
        Command::Explain(flags) => explain::run(flags)?,
        Command::Diff(flags) => diff::run(flags)?,
        Command::Import(flags) => import::run(flags)?,
        Command::Demo(flags) => demo::run(flags)?,
        Command::Status(flags) => status::run(flags)?,
        Command::Wait(flags) => wait::run(flags)?,
        Command::Connections(flags) => connections::run(flags)?,
        Command::Sidecar(flags) => sidecar::run(flags)?,
        Command::Identity(flags) => identity::run(flags)?,
        Command::Schema => print(format!("{:#}\n", crate::manifest::json_schema())),
        #[cfg(feature = "kubernetes")]
        Command::Crds { policies } => {
            use crate::source::kubernetes::{definitions, policy_definitions};
            print(if policies { policy_definitions() } else { definitions() });
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "snigate", &mut script);
            print(String::from_utf8_lossy(&script));
        }
        Command::StandIn => systemd::StandIn::run(),
    }
    Ok(())
}

/// A variable that is empty counts as unset, which is how Compose and Helm write an option that isn't used.
fn parse_arguments() -> Command {
    let is_empty =
        |variable: &std::ffi::OsStr| std::env::var_os(variable).is_some_and(|value| value.is_empty());
    let mut parser = Command::command().mut_subcommands(|command| {
        arrange_help(command)
            .mut_args(|flag| if flag.get_env().is_some_and(is_empty) { flag.env(None) } else { flag })
    });
    Command::from_arg_matches(&parser.get_matches_mut())
        .unwrap_or_else(|error| error.format(&mut parser).exit())
}

/// Puts first, in a command's help, the flags that matter to it.
fn arrange_help(command: clap::Command) -> clap::Command {
    let own: &[&str] = match command.get_name() {
        "check" => &["on_error"],
        "explain" => &["host", "alpn", "ingress", "client", "live", "admin", "json"],
        "diff" => &["config", "against", "admin", "json"],
        _ => return command,
    };
    command.mut_args(|flag| match own.iter().chain(&LOADING).position(|id| flag.get_id() == id) {
        Some(place) => flag.display_order(place),
        None => flag.help_heading(THE_REST),
    })
}
