//! `snigate wait`

use std::io::Write;
use std::time::{Duration, Instant};

use hyper::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::admin_client::{AdminFlag, AskError, Pairs, retry};
use super::connections::as_typed;
use super::output::{CommandError, CommandResult, print, report};
use crate::admin::{DrainProgress, Verdict};
use crate::manifest::diagnostic::{Diagnostic, Severity};
use crate::model::{HostPort, Shown, counted, duration};

/// Each look walks all of the gateway's endpoints.
const DRAIN_POLL: Duration = Duration::from_millis(200);
const FOR_EVER: Duration = Duration::from_secs(u32::MAX as u64);

#[derive(clap::Args)]
pub struct WaitFlags {
    /// Also wait until this endpoint is draining and has no connection
    #[arg(long, value_name = "HOST[:PORT]", value_parser = as_typed(HostPort::parse_endpoint))]
    drained: Option<String>,

    /// When to give up; `0s` waits for ever
    #[arg(long, env = "SNIGATE_TIMEOUT", value_name = "DURATION", default_value = "90s", value_parser = duration::parse)]
    timeout: Duration,

    #[command(flatten)]
    admin: AdminFlag,

    /// Print JSON
    #[arg(long, env = "SNIGATE_JSON", value_parser = clap::builder::BoolishValueParser::new())]
    json: bool,
}

pub fn run(flags: WaitFlags) -> CommandResult {
    let timeout = if flags.timeout.is_zero() { FOR_EVER } else { flags.timeout.min(FOR_EVER) };
    let deadline = Instant::now() + timeout;
    let verdict: Verdict = flags.ask(deadline, "/wait", &[])?;
    if !flags.json && verdict.live {
        let Verdict { generation, version, pid, .. } = &verdict;
        print(format_args!("live: generation {generation}, in snigate {} with pid {pid}\n", Shown(version)));
    }
    let mut answer = json!(verdict);
    let mut result = judge(&verdict);
    if let Some(endpoint) = &flags.drained {
        result = result.and_then(|()| flags.until_drained(deadline, endpoint));
        answer["drained"] = result.is_ok().into();
    }
    if flags.json {
        print(format_args!("{answer:#}\n"));
    }
    result
}

/// Prints the load's warnings and errors, and fails unless the gateway serves what was deployed.
fn judge(verdict: &Verdict) -> CommandResult {
    let mut stderr = std::io::stderr();
    for warning in &verdict.warnings {
        let _ = writeln!(stderr, "warning: {}", Shown(warning));
    }
    if let more @ 1.. = verdict.warning_count.saturating_sub(verdict.warnings.len()) {
        let _ = writeln!(stderr, "and {}; `snigate check` shows them", counted(more, "more warning"));
    }
    let mut causes = Vec::new();
    if let Some(error) = &verdict.upgrade_error {
        let message = format!("the latest upgrade failed: {}", Shown(error));
        if verdict.reloaded_since_upgrade_error {
            report(&[Diagnostic::warning(message, "the gateway's log says more")]);
        } else {
            let help =
                "the gateway's log says more; upgrade again, or send SIGHUP to stay with the running version";
            causes.push(Diagnostic::error(message, help));
        }
    }
    if let Some(error) = &verdict.error {
        for line in error.lines().chain([""]) {
            let _ = writeln!(stderr, "{}", Shown(line));
        }
        let message = format!("the files are not all live; generation {} is served", verdict.generation);
        causes.push(Diagnostic::error(message, "fix the errors above"));
    }
    if causes.is_empty() { Ok(()) } else { Err(CommandError(causes)) }
}

impl WaitFlags {
    fn until_drained(&self, deadline: Instant, endpoint: &str) -> CommandResult {
        let mut has_told = false;
        loop {
            let progress: DrainProgress = self.ask(deadline, "/drained", &[("endpoint", endpoint.into())])?;
            if progress.drained {
                if !self.json {
                    print(format_args!("drained: {endpoint}\n"));
                }
                return Ok(());
            }
            let (message, help) = match progress.not_draining_in.join("`, `") {
                backends if backends.is_empty() => (
                    format!("{endpoint} still has {}", counted(progress.connections as usize, "connection")),
                    "give them a longer `--timeout`, or end them with `snigate connections --cut`",
                ),
                backends => (
                    format!("{endpoint} is not draining in `{}`", Shown(&backends)),
                    "list it under `drain` in every DeploymentConfig that has it",
                ),
            };
            if deadline - Instant::now() <= DRAIN_POLL {
                return Err(CommandError::new(message, help));
            }
            if !std::mem::replace(&mut has_told, true) {
                report(&[Diagnostic::new(Severity::Note, format!("waiting: {message}"), help)]);
            }
            std::thread::sleep(DRAIN_POLL);
        }
    }

    /// Asks again while the gateway is starting, or is between two processes.
    fn ask<T: DeserializeOwned>(&self, deadline: Instant, path: &str, query: &Pairs) -> CommandResult<T> {
        let will_pass = |error: &AskError| error.is_for_now() || matches!(error, AskError::Io(_));
        let asked = retry(deadline - Instant::now(), will_pass, |left| self.admin.ask(path, query, left));
        asked.map_err(|error| match error {
            AskError::Io(_) | AskError::Refused(StatusCode::SERVICE_UNAVAILABLE, _) => CommandError::new(
                format!("no verdict from {} within {}: {error}", self.admin.address(), duration::format(self.timeout)),
                "check that the gateway is running at this `--admin` address, and that no file is still being written",
            ),
            _ => self.admin.failure(path, error),
        })
    }
}
