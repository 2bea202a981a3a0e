//! `snigate connections`

use std::os::unix::net::UnixStream;

use hyper::StatusCode;
use serde_json::{Value, json};

use super::admin_client::{AdminFlag, AskError, PATIENCE, Pairs, exchange, retry};
use super::flags::ControlFlag;
use super::output::{CommandError, CommandResult, SHOWN_ROWS, list, print, table};
use crate::admin::MAX_PAGE_SIZE;
use crate::model::{HostPort, NamePattern, parse_network};

/// The filters read no environment variables, so that only the command line decides what `--cut` resets.
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("filter").multiple(true))]
pub struct ConnectionsFlags {
    /// Only those from this address or network
    #[arg(long, group = "filter", value_name = "CIDR", value_parser = as_typed(parse_network))]
    client: Option<String>,

    /// Only those of this route, by the name that `snigate status` shows
    #[arg(long, group = "filter", value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    route: Option<String>,

    /// Only those for this name or wildcard
    #[arg(long, group = "filter", value_name = "HOST", value_parser = as_typed(NamePattern::parse))]
    sni: Option<String>,

    /// Only those to this endpoint, by any port or protocol
    #[arg(long, group = "filter", value_name = "HOST[:PORT]", value_parser = as_typed(HostPort::parse_endpoint))]
    endpoint: Option<String>,

    /// Count them by client, the busiest first
    #[arg(long)]
    top: bool,

    /// Reset them, through the control socket; it wants at least one filter
    #[arg(long, requires = "filter", conflicts_with = "top")]
    cut: bool,

    /// Print JSON, with every row
    #[arg(long, env = "SNIGATE_JSON", value_parser = clap::builder::BoolishValueParser::new())]
    json: bool,

    #[command(flatten)]
    admin: AdminFlag,

    #[command(flatten)]
    control: ControlFlag,
}

/// Checks a value and keeps its text for the gateway, so that a malformed one is an error of usage.
pub fn as_typed<T, E>(parse: fn(&str) -> Result<T, E>) -> impl Fn(&str) -> Result<String, E> + Clone {
    move |text| parse(text).map(|_| text.to_owned())
}

pub fn run(flags: ConnectionsFlags) -> CommandResult {
    let ConnectionsFlags { client, route, sni, endpoint, .. } = &flags;
    let filters = [("client", client), ("route", route), ("sni", sni), ("endpoint", endpoint)];
    let query: Vec<_> = filters.into_iter().filter_map(|(key, value)| Some((key, value.clone()?))).collect();
    let answer = if flags.cut { cut(&flags, &query)? } else { fetch(&flags, &query)? };
    print(match (flags.json, flags.cut, flags.top) {
        (true, ..) => format!("{answer:#}\n"),
        (_, true, _) => format!("connections cut: {}\n", answer["cut"]),
        (.., true) => by_client(&answer),
        _ => one_by_one(&answer),
    });
    Ok(())
}

/// A screenful, or for `--json` every page.
fn fetch(flags: &ConnectionsFlags, filters: &Pairs) -> CommandResult<Value> {
    let key = if flags.top { "clients" } else { "connections" };
    let page = |after: &Value| {
        let mut query = filters.to_vec();
        query.push(("limit", if flags.json { MAX_PAGE_SIZE } else { SHOWN_ROWS }.to_string()));
        query.extend(flags.top.then(|| ("top", "true".to_owned())));
        query.extend(after.as_u64().map(|after| ("after", after.to_string())));
        let page: Value = flags.admin.get("/connections", &query)?;
        let rows =
            page[key].as_array().ok_or_else(|| flags.admin.failure("/connections", AskError::Foreign))?;
        Ok::<_, CommandError>((rows.clone(), page))
    };
    let (mut rows, mut answer) = page(&Value::Null)?;
    while flags.json && answer["next"].is_u64() {
        let (more, later) = page(&answer["next"])?;
        rows.extend(more);
        answer["next"] = later["next"].clone();
    }
    answer[key] = json!(rows);
    Ok(answer)
}

fn cut(flags: &ConnectionsFlags, filters: &Pairs) -> CommandResult<Value> {
    let help = "give the path that the gateway has as `--control`, and run this as its user or as root";
    let path =
        flags.control.path().ok_or_else(|| CommandError::new("`--cut` needs the control socket", help))?;
    let ask = |_| {
        let stream = UnixStream::connect(&path)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        exchange(stream, "POST", "localhost", "/cut", filters)
    };
    retry(PATIENCE, AskError::is_for_now, ask).map_err(|error| {
        let is_filter = matches!(error, AskError::Refused(StatusCode::BAD_REQUEST, _));
        let help = if is_filter { "correct the filters" } else { help };
        CommandError::new(format!("can't cut through {path:?}: {error}"), help)
    })
}

fn by_client(answer: &Value) -> String {
    let columns = [("CLIENT", "/client"), ("OPEN", "/connections")];
    let rows = table(&columns, list(&answer["clients"]), answer["clientCount"].as_u64());
    format!("open connections: {}; clients: {}\n{rows}", answer["total"], answer["clientCount"])
}

fn one_by_one(answer: &Value) -> String {
    let columns = [
        ("SINCE", "/time"),
        ("CLIENT", "/client"),
        ("PROTOCOL", "/protocol"),
        ("NAME", "/sni"),
        ("ROUTE", "/route"),
        ("ENDPOINT", "/endpoint"),
        ("BYTES IN", "/bytesIn"),
        ("BYTES OUT", "/bytesOut"),
    ];
    let rows = table(&columns, list(&answer["connections"]), answer["total"].as_u64());
    format!("open connections: {}\n{rows}", answer["total"])
}
