//! `snigate wait`

use std::io::Write;
use std::time::{Duration, Instant};

use hyper::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::admin_client::{AdminFlag, AskError, retry};
use super::connections::as_typed;
use super::failure::{Failure, print, report};
use crate::admin::{DrainProgress, Verdict};
use crate::manifest::diagnostic::{Diagnostic, Severity};
use crate::model::address::HostPort;
use crate::model::duration;
use crate::model::text::{Shown, counted};

/// Each look walks all of the gateway's endpoints.
const DRAIN_POLL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct WaitFlags {
    /// Also wait until this endpoint is draining and has no connection
    #[arg(long, value_name = "HOST[:PORT]", value_parser = as_typed(str::parse::<HostPort>))]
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

pub fn run(flags: WaitFlags) -> Result<(), Failure> {
    let started = Instant::now();
    let verdict: Verdict = flags.ask(started, "/wait", &[])?;
    if !flags.json && verdict.live {
        let Verdict { generation, version, pid, .. } = &verdict;
        print(format_args!("live: generation {generation}, in snigate {} with pid {pid}\n", Shown(version)));
    }
    let mut answer = json!(verdict);
    let mut result = judge(&verdict);
    if let (Ok(()), Some(endpoint)) = (&result, &flags.drained) {
        result = flags.until_drained(started, endpoint);
    }
    if flags.drained.is_some() {
        answer["drained"] = result.is_ok().into();
    }
    if flags.json {
        print(format_args!("{answer:#}\n"));
    }
    result
}

/// Prints the load's warnings and errors, and fails unless the gateway serves what was deployed.
fn judge(verdict: &Verdict) -> Result<(), Failure> {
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
    if causes.is_empty() { Ok(()) } else { Err(Failure(causes)) }
}

impl WaitFlags {
    fn until_drained(&self, started: Instant, endpoint: &str) -> Result<(), Failure> {
        let mut has_told = false;
        loop {
            let progress: DrainProgress =
                self.ask(started, "/drained", &[("endpoint", endpoint.to_owned())])?;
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
            if self.time_left(started) <= DRAIN_POLL {
                return Err(Failure::new(message, help));
            }
            if !std::mem::replace(&mut has_told, true) {
                report(&[Diagnostic::new(Severity::Note, format!("waiting: {message}"), help)]);
            }
            std::thread::sleep(DRAIN_POLL);
        }
    }

    /// Asks again while the gateway is starting, or is between two processes.
    fn ask<T: DeserializeOwned>(
        &self,
        started: Instant,
        path: &str,
        query: &[(&str, String)],
    ) -> Result<T, Failure> {
        let will_pass = |error: &AskError| error.is_for_now() || matches!(error, AskError::Io(_));
        let asked =
            retry(self.time_left(started), will_pass, |left| self.admin.get_within(left, path, query));
        asked.map_err(|error| match error {
            AskError::Io(_) | AskError::Refused(StatusCode::SERVICE_UNAVAILABLE, _) => Failure::new(
                format!("no verdict from {} within {}: {error}", self.admin.address(), duration::format(self.timeout)),
                "check that the gateway is running at this `--admin` address, and that no file is still being written",
            ),
            _ => self.admin.failure(path, error),
        })
    }

    fn time_left(&self, started: Instant) -> Duration {
        let timeout =
            if self.timeout.is_zero() { Duration::from_secs(u32::MAX.into()) } else { self.timeout };
        timeout.saturating_sub(started.elapsed())
    }
}
