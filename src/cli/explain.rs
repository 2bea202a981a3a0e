//! `snigate explain`

use std::net::IpAddr;

use serde_json::{Value, json};

use super::admin_client::AskError;
use super::flags::RunFlags;
use super::output::{CommandError, CommandResult, print};
use crate::admin::Live;
use crate::model::{Hostname, Shown};
use crate::route::Index;
use crate::view::{Explanation, HelloQuery, abridged, choose_ingress};

const FILES_SHOWN: usize = 5;

#[derive(clap::Args)]
pub struct ExplainFlags {
    /// The hello's server name; leave it out for a hello without one
    #[arg(value_parser = Hostname::parse)]
    host: Option<Hostname>,

    /// The ALPN ids that the hello offers
    #[arg(long, env = "SNIGATE_ALPN", value_name = "ID,ID", value_delimiter = ',')]
    alpn: Vec<String>,

    /// The hello comes over QUIC; without --alpn it offers h3
    #[arg(long)]
    quic: bool,

    /// The ingress that the hello arrives on [default: the sole one, or `default`]
    #[arg(long, env = "SNIGATE_INGRESS", value_name = "NAME")]
    ingress: Option<String>,

    /// Also say whether a client at this address is allowed
    #[arg(long, env = "SNIGATE_CLIENT", value_name = "IP")]
    client: Option<IpAddr>,

    /// Ask the gateway at --admin, which also knows its endpoints' state, and read no files
    #[arg(long, env = "SNIGATE_LIVE", value_parser = clap::builder::BoolishValueParser::new())]
    live: bool,

    /// Print JSON
    #[arg(long, env = "SNIGATE_JSON", value_parser = clap::builder::BoolishValueParser::new())]
    json: bool,

    #[command(flatten)]
    run: RunFlags,
}

pub fn run(flags: ExplainFlags) -> CommandResult {
    let (explanation, source, json) = if flags.live { ask(&flags)? } else { read(&flags)? };
    print(if flags.json { format!("{json:#}\n") } else { format!("{explanation}source        {source}\n") });
    if explanation.is_served() { Ok(()) } else { Err(CommandError::default()) }
}

/// Gives the gateway's explanation, where it is from, and both as JSON.
fn ask(flags: &ExplainFlags) -> CommandResult<(Explanation, String, Value)> {
    let admin = flags.run.gateway()?;
    let query = [
        ("host", flags.host.as_ref().map(Hostname::to_string).unwrap_or_default()),
        ("alpn", flags.alpn.join(",")),
        ("quic", flags.quic.to_string()),
        ("ingress", flags.ingress.clone().unwrap_or_default()),
        ("client", flags.client.as_ref().map(IpAddr::to_string).unwrap_or_default()),
    ];
    let json: Value = admin.get("/explain", &query)?;
    let Live { answer, generation, stale } =
        serde_json::from_value(json.clone()).map_err(|_| admin.failure("/explain", AskError::Foreign))?;
    let mut source = format!("the gateway at {}, generation {generation}", admin.address());
    source.extend(stale.then_some("; its files have changes that it refused"));
    Ok((answer, source, json))
}

/// As [`ask`], from the files.
fn read(flags: &ExplainFlags) -> CommandResult<(Explanation, String, Value)> {
    let resolved = flags.run.load_offline(flags.run.strict).map_err(|refusal| CommandError(refusal.0))?;
    let routing = &resolved.history.routing;
    let ingress = choose_ingress(routing, flags.ingress.as_deref())
        .map_err(|error| CommandError::new(error.to_string(), "choose one with `--ingress NAME`"))?;
    let query = HelloQuery::new(ingress, flags.host.clone(), &flags.alpn.join(","), flags.quic);
    let query = HelloQuery { client: flags.client, ..query };
    let explanation = Explanation::new(routing, &resolved.endpoints, &Index::build(routing)[ingress], &query);

    let files: Vec<_> = resolved.history.versions.keys().map(|path| path.to_string_lossy()).collect();
    let mut shown = abridged(files.iter().map(|path| Shown(path).to_string()), FILES_SHOWN);
    shown.extend((!flags.run.route.is_empty()).then(|| "--route".to_owned()));
    shown.extend(flags.run.kubernetes.settings().map(|_| "the cluster".to_owned()));
    let read = if shown.is_empty() { "no file".to_owned() } else { shown.join(", ") };
    let mut json = json!(explanation);
    json["files"] = json!(files);
    Ok((explanation, format!("{read} (--live asks the running gateway)"), json))
}
