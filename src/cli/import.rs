//! `snigate import`

use std::io::Write;
use std::path::PathBuf;

use serde_json::json;

use super::output::{CommandError, CommandResult, print};
use crate::import::{Files, Format, Import, Options, import};

#[derive(clap::Args)]
pub struct ImportFlags {
    /// The proxy's main file, a fragment of one, or the output of `nginx -T`
    file: PathBuf,
    /// The proxy that the file is for, where its name and content leave that open
    #[arg(long, value_name = "PROXY", ignore_case = true)]
    from: Option<Format>,
    /// The folder where the file's absolute paths begin
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
    /// If something can't be carried, print the rest, with the names that it bears on refused
    #[arg(long)]
    partial: bool,
    /// Print the report and the manifests as one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(flags: ImportFlags) -> CommandResult {
    let options = Options {
        format: flags.from,
        is_partial: flags.partial,
        environment: &|name| std::env::var(name).ok(),
    };
    let imported = Files::open(&flags.file, flags.root.as_deref()).and_then(|files| import(files, &options));
    let Import { format, manifests, report } = imported.map_err(|error| *error)?;
    let is_whole = report.is_whole() && manifests.is_some();
    let verdict = match (report.is_whole(), &manifests) {
        (true, Some(_)) if report.has_left_behind() => {
            "ok: the TCP and passthrough parts came over whole, and pass `snigate check`; see to what is left behind before you switch"
        }
        (true, Some(_)) => "ok: the TCP and passthrough parts came over whole, and pass `snigate check`",
        (true, None) => "failed: the file has no TCP or passthrough listener that snigate can take over",
        (false, Some(_)) => {
            "failed: the manifests are partial, and refuse the connections that the errors bear on"
        }
        (false, None) if flags.partial => "failed: nothing is left that can be carried",
        (false, None) => {
            "failed: what is left behind bears on where connections go or who may connect; `--partial` prints the rest"
        }
    };
    if flags.json {
        let mut json = report.to_json();
        json["from"] = json!(format!("{format:?}").to_ascii_lowercase());
        json["whole"] = json!(is_whole);
        json["verdict"] = json!(verdict);
        json["manifests"] = json!(manifests);
        print(format_args!("{json:#}\n"));
    } else {
        // A full disk must not leave half a configuration behind a status of 0.
        let mut stdout = std::io::stdout().lock();
        let written =
            stdout.write_all(manifests.unwrap_or_default().as_bytes()).and_then(|()| stdout.flush());
        written.map_err(|error| {
            CommandError::new(
                format!("can't write the manifests: {error}"),
                "send them to a file on a disk with room",
            )
        })?;
        let _ = std::io::stderr().write_all(format!("{report}\n{verdict}\n").as_bytes());
    }
    if is_whole { Ok(()) } else { Err(CommandError::default()) }
}
