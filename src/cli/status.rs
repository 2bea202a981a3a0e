//! `snigate status`

use serde::Deserialize;
use serde_json::Value;

use super::admin_client::{AdminFlag, AskError};
use super::output::{CommandError, CommandResult, SHOWN_ROWS, cell, list, print, table, time};
use crate::model::{Hostname, Shown};
use crate::view::{EndpointView, Explanation};

const DOMAIN_COLUMNS: [(&str, &str); 4] = [
    ("HOST", "/host"),
    ("PHASE", "/status/phase"),
    ("EXPIRES", "/status/expiresAt"),
    ("MESSAGE", "/status/message"),
];

#[derive(clap::Args)]
pub struct StatusFlags {
    /// Show only this host: its routes, endpoints, Domain and latest failures
    #[arg(value_parser = Hostname::parse)]
    host: Option<Hostname>,

    #[command(flatten)]
    admin: AdminFlag,

    /// Print the whole of `/status`, or of `/host`
    #[arg(long, env = "SNIGATE_JSON", value_parser = clap::builder::BoolishValueParser::new())]
    json: bool,
}

pub fn run(flags: StatusFlags) -> CommandResult {
    if let Some(host) = &flags.host {
        return show_host(host, &flags);
    }
    let limit = (!flags.json).then(|| ("limit", SHOWN_ROWS.to_string()));
    let status: Value = flags.admin.get("/status", limit.as_slice())?;
    if !status["config"].is_object() {
        return Err(flags.admin.failure("/status", AskError::Foreign));
    }
    print(if flags.json { format!("{status:#}\n") } else { summary(&status) });
    Ok(())
}

fn show_host(host: &Hostname, flags: &StatusFlags) -> CommandResult {
    let report: Value = flags.admin.get("/host", &[("name", host.to_string())])?;
    let routes = Vec::<Explanation>::deserialize(&report["routes"])
        .map_err(|_| flags.admin.failure("/host", AskError::Foreign))?;
    print(if flags.json { format!("{report:#}\n") } else { host_summary(host, &routes, &report) });
    if report["served"] == true { Ok(()) } else { Err(CommandError::default()) }
}

fn host_summary(host: &Hostname, routes: &[Explanation], report: &Value) -> String {
    let mut reasons: Vec<_> = routes.iter().filter_map(Explanation::why_not).collect();
    reasons.dedup();
    let why = reasons.join("; ");
    let mut text = match (report["served"] == true, why.is_empty()) {
        (true, true) => format!("{host} is served\n"),
        (true, false) => format!("{host} is served, but not for every hello: {}\n", Shown(&why)),
        (false, true) => format!("{host} is not served: the gateway has no ingress\n"),
        (false, false) => format!("{host} is not served: {}\n", Shown(&why)),
    };
    if report["stale"] == true {
        text += "STALE: the files have changes that the gateway refused; `snigate status` says why\n";
    }
    text.extend(routes.iter().map(|route| format!("\n{route}")));
    text += &table(&DOMAIN_COLUMNS, list(&report["domains"]), None);
    let columns = [
        ("FAILED AT", "/time"),
        ("CLIENT", "/client"),
        ("NAME", "/sni"),
        ("OUTCOME", "/outcome"),
        ("REASON", "/reason"),
        ("ENDPOINT", "/endpoint"),
        ("ERROR", "/error"),
    ];
    let failures = list(&report["failures"]);
    text += &table(&columns, &failures[..failures.len().min(SHOWN_ROWS)], Some(failures.len() as u64));
    text.extend(failures.is_empty().then_some("\nnone of the gateway's latest failures is for this host\n"));
    text
}

fn cluster_summary(view: &Value) -> String {
    let leader = match (view["isLeader"] == true, view["leader"].as_str()) {
        (true, _) => "this replica".to_owned(),
        (false, leader) => Shown(leader.unwrap_or("nobody")).to_string(),
    };
    let state = if view["stale"] == true { "STALE, last current" } else { "current" };
    let error = view["error"].as_str().map(|error| format!("  {}\n", Shown(error))).unwrap_or_default();
    let lease = cell(&view["lease"]);
    format!("cluster: {state} {} s ago; {leader} has the Lease {lease}\n{error}", view["ageSeconds"])
}

fn with_shown_state(endpoint: &Value) -> Value {
    let mut row = endpoint.clone();
    if let (Ok(view), Some(state)) = (EndpointView::deserialize(endpoint), row.get_mut("state")) {
        *state = view.shown_state().into();
    }
    row
}

fn summary(status: &Value) -> String {
    let config = &status["config"];
    let mut text = format!(
        "snigate {}, pid {}, {}, up since {}\nconnections: {} of at most {}\nconfiguration: generation {}, loaded {}\n",
        cell(&status["version"]),
        status["pid"],
        if status["ready"] == true { "ready" } else { "not ready" },
        time(&status["startedAt"]),
        status["activeConnections"],
        status["connectionLimit"],
        config["generation"],
        time(&config["loadedAt"]),
    );
    text.extend(status.get("cluster").filter(|view| view.is_object()).map(cluster_summary));
    if let Some(error) = config["error"].as_str() {
        text += &format!("\nSTALE since {}:\n", time(&config["failedAt"]));
        text.extend(error.lines().map(|line| format!("  {}\n", Shown(line))));
    }
    if let Some(error) = status["upgradeError"].as_str() {
        text += &format!("warning: the latest upgrade failed: {}\n", Shown(error));
    }
    text.extend(list(&config["warnings"]).iter().map(|warning| format!("warning: {}\n", cell(warning))));
    let columns = [
        ("INGRESS", "/name"),
        ("LISTEN", "/listen"),
        ("HTTP", "/httpListen"),
        ("OPEN", "/activeConnections"),
        ("ENDED WITHOUT A ROUTE", "/outcomes"),
    ];
    text += &table(&columns, list(&status["ingresses"]), None);
    let columns = [
        ("ROUTE", "/name"),
        ("INGRESS", "/ingress"),
        ("OPEN", "/activeConnections"),
        ("BYTES IN", "/bytesIn"),
        ("BYTES OUT", "/bytesOut"),
        ("ENDED", "/outcomes"),
    ];
    text += &table(&columns, list(&status["routes"]), status["routeCount"].as_u64());
    let columns = [
        ("BACKEND", "/deploymentConfig"),
        ("ENDPOINT", "/address"),
        ("STATE", "/state"),
        ("OPEN", "/activeConnections"),
        ("LAST ERROR", "/lastError"),
        ("AT", "/lastErrorAt"),
    ];
    let endpoints: Vec<_> = list(&status["endpoints"]).iter().map(with_shown_state).collect();
    text += &table(&columns, &endpoints, status["endpointCount"].as_u64());
    text += &table(&DOMAIN_COLUMNS, list(&status["domains"]), status["domainCount"].as_u64());
    text
}
