//! `snigate diff`

use std::path::{Path, PathBuf};
use std::str::FromStr;

use serde::Serialize;

use super::admin_client::AskError;
use super::flags::RunFlags;
use super::output::{CommandError, CommandResult, OrCant, aligned, print, report};
use crate::admin::ServedConfig;
use crate::controller::{History, Ledger, LoadFlags, LoadSettings, Resolved, resolve};
use crate::domain::store::ClaimRecord;
use crate::manifest::diagnostic::Diagnostic;
use crate::model::{Hostname, Shown, counted};
use crate::source::files::{OnError, Reader};
use crate::view::{Diff, Loaded, View};

#[derive(clap::Args)]
pub struct DiffFlags {
    /// Compare with these files [default: what the gateway at --admin serves]
    #[arg(long, env = "SNIGATE_AGAINST", value_name = "PATH")]
    against: Option<PathBuf>,

    /// Exit with status 1 if a change lets in a client who was kept out
    #[arg(long, env = "SNIGATE_FAIL_ON_WIDENING", value_parser = clap::builder::BoolishValueParser::new())]
    fail_on_widening: bool,

    /// Print JSON
    #[arg(long, env = "SNIGATE_JSON", value_parser = clap::builder::BoolishValueParser::new())]
    json: bool,

    #[command(flatten)]
    run: RunFlags,
}

/// What the files are compared with, and what they are loaded under.
struct Baseline {
    name: String,
    view: View,
    settings: LoadSettings,
    record: ClaimRecord,
    history: History,
}

#[derive(Serialize)]
struct DiffReport<'a> {
    against: &'a str,
    changed: bool,
    widens: bool,
    #[serde(flatten)]
    diff: &'a Diff<'a>,
}

pub fn run(DiffFlags { against, fail_on_widening, json, run: mut flags }: DiffFlags) -> CommandResult {
    let path = flags.config.take().unwrap_or("config".into());
    let before = match against {
        Some(against) => of_files(&against, &flags)?,
        None => of_gateway(flags)?,
    };
    let resolved = load(&path, &before.settings, &before.record, &before.history)?;
    report(&resolved.diagnostics);
    let after = view(&resolved);
    let diff = Diff::new(&before.view, &after).with_widenings();
    let widenings = diff.widening_count();
    let against = &before.name;
    if json {
        let report = DiffReport { against, changed: !diff.is_empty(), widens: widenings > 0, diff: &diff };
        print(serde_json::to_string_pretty(&report).or_cant("write JSON")? + "\n");
    } else {
        print(format_args!("against {}: {}", Shown(against), in_words(&diff)));
    }
    if fail_on_widening && widenings > 0 {
        let message =
            format!("the files are valid, but access is widened by {}", counted(widenings, "change"));
        return Err(CommandError::new(message, "if that is meant, leave out `--fail-on-widening`"));
    }
    Ok(())
}

/// The tally, a table of the changes, and then whom each widening lets in.
fn in_words(diff: &Diff<'_>) -> String {
    if diff.is_empty() {
        return "no change\n".to_owned();
    }
    let mut rows = vec![["CHANGE", "WHAT", "BEFORE", "AFTER"].map(str::to_owned).into()];
    let mut reasons = String::new();
    for (mut row, widening) in diff.rows() {
        if let Some(why) = widening {
            row[0] += ", WIDENS";
            reasons += &format!("widens: {}: {}\n", row[1], Shown(why));
        }
        rows.push(row.into());
    }
    let gap = if reasons.is_empty() { "" } else { "\n" };
    format!("{}\n{}{gap}{reasons}", diff.tally(), aligned(&rows))
}

fn of_files(path: &Path, flags: &RunFlags) -> CommandResult<Baseline> {
    let settings = flags.load_settings();
    let mut ledger = Ledger::new(Some(flags.domains.state.folder().into()));
    let resolved =
        load(path, &LoadSettings { strict: false, ..settings.clone() }, ledger.read(), &History::default())?;
    let name = path.display().to_string();
    Ok(Baseline { name, view: view(&resolved), settings, record: resolved.record, history: resolved.history })
}

fn of_gateway(mut flags: RunFlags) -> CommandResult<Baseline> {
    let admin = flags.gateway()?;
    let ServedConfig { generation, flags: its, record, view }: ServedConfig = admin.get("/config", &[])?;
    let name = format!("the gateway at {}", admin.address());
    if generation == 0 {
        return Err(CommandError::new(format!("{name} serves nothing yet"), "wait until it is ready"));
    }
    if its.kubernetes {
        let message = format!("{name} takes its configuration from Kubernetes, so files can't stand for it");
        return Err(CommandError::new(message, "compare files with `--against PATH`"));
    }
    warn_of_overridden(&flags, &its);
    let foreign = || admin.failure("/config", AskError::Foreign);
    flags.listen = parsed(&its.listen).ok_or_else(foreign)?;
    flags.scope = parsed(&its.scope).ok_or_else(foreign)?;
    flags.route = parsed(&its.route).ok_or_else(foreign)?;
    flags.strict |= its.strict;
    let platform_domain =
        its.platform_domain.as_deref().map(Hostname::parse).transpose().map_err(|_| foreign())?;
    Ok(Baseline {
        name: format!("{name}, generation {generation}"),
        view,
        settings: LoadSettings { platform_domain, ..flags.load_settings() },
        record: ClaimRecord::from_stored(&record).map_err(|_| foreign())?,
        history: History::default(),
    })
}

fn warn_of_overridden(flags: &RunFlags, its: &LoadFlags) {
    let given = flags.load_flags();
    let domain = &given.platform_domain;
    for (flag, differs) in [
        ("--listen", !flags.listen.is_empty() && given.listen != its.listen),
        ("--scope", !given.scope.is_empty() && given.scope != its.scope),
        ("--route", !given.route.is_empty() && given.route != its.route),
        ("--platform-domain", domain.is_some() && *domain != its.platform_domain),
    ] {
        if differs {
            let message = format!("`{flag}` is ignored, because a reload goes by the gateway's own");
            report(&[Diagnostic::warning(message, "leave it out, or compare files with `--against PATH`")]);
        }
    }
}

fn parsed<T: FromStr>(texts: &[String]) -> Option<Vec<T>> {
    texts.iter().map(|text| text.parse().ok()).collect()
}

/// No file is skipped, since a diff without it would say that its names vanish.
fn load(
    path: &Path,
    settings: &LoadSettings,
    record: &ClaimRecord,
    served: &History,
) -> CommandResult<Resolved> {
    let settings = LoadSettings { on_error: OnError::Refuse, ..settings.clone() };
    let files = Reader::new(path, settings.manifests.clone(), settings.on_error).read();
    resolve(Some(&files), |_| Ok(()), record, served, &settings)
        .map_err(|refusal| CommandError(refusal.into_causes(settings.strict)))
}

fn view(Resolved { history, endpoints, domains, .. }: &Resolved) -> View {
    Loaded { routing: &history.routing, endpoints, domains }.view()
}
