//! `snigate status`

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use serde_json::Value;

use super::failure::{Failure, print};
use super::flags::DEFAULT_ADMIN;
use crate::model::address::ListenAddr;
use crate::model::text::Shown;

const PATIENCE: Duration = Duration::from_secs(10);
/// A screenful; `--json` has them all.
const SHOWN_ROWS: usize = 30;

#[derive(clap::Args)]
pub struct StatusFlags {
    /// The gateway's admin address
    #[arg(long, env = "SNIGATE_ADMIN", value_name = "ADDR", default_value = DEFAULT_ADMIN)]
    admin: ListenAddr,

    /// Print the whole of `/status`
    #[arg(long, env = "SNIGATE_JSON", value_parser = clap::builder::BoolishValueParser::new())]
    json: bool,
}

pub fn run(flags: StatusFlags) -> Result<(), Failure> {
    let addr = flags.admin.local_target();
    let path = if flags.json { "/status".to_owned() } else { format!("/status?limit={SHOWN_ROWS}") };
    let status = fetch(addr, &path).map_err(|error| {
        Failure::new(
            format!("can't get the status from {addr}: {error}"),
            "check that the gateway is running, and give its `--admin` address",
        )
    })?;
    if flags.json {
        print(format_args!("{status:#}\n"));
    } else {
        print(summary(&status));
    }
    Ok(())
}

fn fetch(addr: SocketAddr, path: &str) -> io::Result<Value> {
    let mut stream = TcpStream::connect_timeout(&addr, PATIENCE)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\nHost: {addr}\r\n\r\n").as_bytes())?;
    let mut response = Vec::new();
    stream.read_to_end(&mut response)?;
    let body = String::from_utf8_lossy(&response)
        .split_once("\r\n\r\n")
        .and_then(|(_, body)| serde_json::from_str::<Value>(body).ok());
    body.filter(|status| status["config"].is_object())
        .ok_or_else(|| io::Error::other("the answer is not snigate's"))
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
    if let Some(error) = config["error"].as_str() {
        text += &format!("\nSTALE since {}:\n", time(&config["failedAt"]));
        text.extend(error.lines().map(|line| format!("  {}\n", Shown(line))));
    }
    text.extend(list(&config["warnings"]).iter().map(|warning| format!("warning: {}\n", cell(warning))));
    let columns = [
        ("INGRESS", "/name"),
        ("LISTEN", "/listen"),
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
        ("ERROR", "/error"),
        ("AT", "/errorAt"),
    ];
    text += &table(&columns, list(&status["endpoints"]), status["endpointCount"].as_u64());
    let columns = [
        ("HOST", "/host"),
        ("PHASE", "/status/phase"),
        ("EXPIRES", "/status/expiresAt"),
        ("MESSAGE", "/status/message"),
    ];
    text += &table(&columns, list(&status["domains"]), status["domainCount"].as_u64());
    text
}

/// Each column is a heading and a JSON pointer into a row. Nothing is shown for no rows.
fn table(columns: &[(&str, &str)], rows: &[Value], total: Option<u64>) -> String {
    if rows.is_empty() {
        return String::new();
    }
    let headings = columns.iter().map(|(heading, _)| (*heading).to_owned()).collect();
    let cells = |row: &Value| {
        columns.iter().map(|(_, pointer)| cell(row.pointer(pointer).unwrap_or_default())).collect()
    };
    let lines: Vec<Vec<String>> = [headings].into_iter().chain(rows.iter().map(cells)).collect();
    let widths: Vec<usize> = (0..columns.len())
        .map(|at| lines.iter().map(|line| line[at].chars().count()).max().unwrap_or(0))
        .collect();
    let mut text = "\n".to_owned();
    for line in &lines {
        let padded: String =
            line.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        text += &format!("{}\n", padded.trim_end());
    }
    if let Some(more @ 1..) = total.map(|total| total.saturating_sub(rows.len() as u64)) {
        text += &format!("and {more} more; --json shows them all\n");
    }
    text
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn time(value: &Value) -> String {
    value
        .as_str()
        .and_then(|time| time.get(..19))
        .map_or("never".to_owned(), |seconds| format!("{}Z", Shown(seconds)))
}

fn cell(value: &Value) -> String {
    let text = match value {
        Value::Null => String::new(),
        Value::String(text) => Shown(text).to_string(),
        Value::Array(items) => items.iter().map(cell).collect::<Vec<_>>().join(", "),
        Value::Object(counts) => {
            counts.iter().map(|(key, count)| format!("{count} {}", Shown(key))).collect::<Vec<_>>().join(", ")
        }
        other => other.to_string(),
    };
    if text.is_empty() { "-".to_owned() } else { text }
}
