//! `snigate wait`

use std::time::Duration;

use hyper::StatusCode;

use super::admin_client::{AdminFlag, AskError, retry};
use super::failure::{Failure, print, report};
use crate::admin::Verdict;
use crate::manifest::diagnostic::Diagnostic;
use crate::model::duration;
use crate::model::text::Shown;

#[derive(clap::Args)]
pub struct WaitFlags {
    /// When to give up; `0s` waits for ever
    #[arg(long, env = "SNIGATE_TIMEOUT", value_name = "DURATION", default_value = "90s", value_parser = duration::parse)]
    timeout: Duration,

    #[command(flatten)]
    admin: AdminFlag,

    /// Print JSON
    #[arg(long, env = "SNIGATE_JSON", value_parser = clap::builder::BoolishValueParser::new())]
    json: bool,
}

pub fn run(WaitFlags { timeout, admin, json }: WaitFlags) -> Result<(), Failure> {
    // The gateway may be starting, or between two processes.
    let will_pass = |error: &AskError| error.is_for_now() || matches!(error, AskError::Io(_));
    let patience = if timeout.is_zero() { Duration::from_secs(u32::MAX.into()) } else { timeout };
    let verdict: Verdict = retry(patience, will_pass, |left| admin.get_within(left, "/wait", &[])).map_err(|error| match error {
        AskError::Io(_) | AskError::Refused(StatusCode::SERVICE_UNAVAILABLE, _) => Failure::new(
            format!("no verdict from {} within {}: {error}", admin.address(), duration::format(timeout)),
            "check that the gateway is running at this `--admin` address, and that no file is still being written",
        ),
        _ => admin.failure("/wait", error),
    })?;
    let Verdict { live, generation, error, version, pid, upgrade_error } = &verdict;
    if let Some(error) = upgrade_error {
        report(&[Diagnostic::warning(
            format!("the latest upgrade failed: {}", Shown(error)),
            "the gateway's log says more",
        )]);
    }
    if json {
        print(format_args!("{:#}\n", serde_json::json!(verdict)));
    } else if *live {
        print(format_args!("live: generation {generation}, in snigate {} with pid {pid}\n", Shown(version)));
    }
    let Some(error) = error else { return Ok(()) };
    let causes: String = error.lines().map(|line| format!("{}\n", Shown(line))).collect();
    let _ = std::io::Write::write_all(&mut std::io::stderr(), format!("{causes}\n").as_bytes());
    Err(Failure::new(
        format!("the files are not all live; generation {generation} is served"),
        "fix the errors above",
    ))
}
