//! Backends whose endpoints are made from the client's name.
//!
//! Every gateway here asks only the test's own nameserver, and outside a namespace every answer is a loopback address.

mod dnsmasq;
mod expansions;
mod guarded;
mod loading;
mod lookups;
mod loops;
mod operating;
mod reach;

use std::fmt::Display;
use std::net::{IpAddr, SocketAddr};

use serde_json::{Value, json};

use crate::harness::*;

const LOOPBACK: &str = "127.0.0.0/8";
const HOST: &str = "www.sites.test";

fn asking(nameserver: SocketAddr) -> Options {
    let mut command = snigate();
    command.env("LOCALDOMAIN", "search.test").env("RES_OPTIONS", "ndots:5 timeout:5 attempts:2");
    Gateway::options().command(command).args(&["--nameserver", &nameserver.to_string()])
}

fn start(dns: &Nameserver, manifests: impl AsRef<[u8]>) -> Gateway {
    asking(dns.address).args(&["--access-log=log"]).start(manifests)
}

/// It gives every name the IP address of `server`.
fn all_names_at(server: SocketAddr) -> Nameserver {
    let dns = Nameserver::start();
    dns.set("*", at(&[server]));
    dns
}

fn at(servers: &[SocketAddr]) -> Entry {
    Entry::Addresses(servers.iter().map(SocketAddr::ip).collect())
}

/// They have one port, each on a loopback address that is this process's alone.
fn addresses<const N: usize>() -> [SocketAddr; N] {
    let first = free_address();
    let IpAddr::V4(ip) = first.ip() else { panic!("{first} is not IPv4") };
    let [_, high, middle, low] = ip.octets();
    std::array::from_fn(|at| ([127, high + 65 * at as u8, middle, low], first.port()).into())
}

/// The backend `named`, which may reach loopback.
fn named(endpoints: impl IntoIterator<Item: Display>) -> Manifest {
    Manifest::deployment("named", endpoints).spec("reach", [LOOPBACK])
}

/// It dials the client's name at the port of `server`.
fn sni_at(server: SocketAddr) -> Manifest {
    named([format!("$sni:{}", server.port())])
}

fn to_named() -> Rule {
    Rule::host("*.sites.test").to("named")
}

fn route(rule: Rule) -> Manifest {
    Manifest::route("sites", [rule])
}

fn sites(backend: Manifest) -> String {
    yaml![route(to_named()), backend]
}

/// An ingress for TLS and QUIC, and for plain HTTP at `http`.
fn every_protocol(http: SocketAddr) -> Manifest {
    Manifest::ingress("default").spec("quic", true).spec("httpListen", [http.to_string()])
}

/// No two are alike, as with real clients. A second copy would be taken for a loop.
fn hello(host: &str) -> Vec<u8> {
    Hello::nameless().extension(0x0a0a, &noise(16)).names(&[host.as_bytes()]).bytes()
}

/// Which [`Backend::named`] answers these bytes of a client at 127.0.0.`client`, or the outcome and its causes.
#[track_caller]
fn fate_of(gateway: &Gateway, client: u8, address: SocketAddr, bytes: impl AsRef<[u8]>) -> String {
    let client = Peer::connect_from([127, 0, 0, client], address);
    client.send(bytes);
    let source = client.stream.local_addr().unwrap();
    let greeting = client.greeting().filter(|line| !line.starts_with("HTTP/"));
    drop(client);
    greeting.unwrap_or_else(|| ending(gateway, source))
}

#[track_caller]
fn fate(gateway: &Gateway, host: &str) -> String {
    fate_of(gateway, 1, gateway.address, hello(host))
}

/// What the access log has of a client, as `OUTCOME: REASON: ERROR`.
#[track_caller]
fn ending(gateway: &Gateway, client: SocketAddr) -> String {
    let line = logged_where(gateway, |line| line["client"] == client.to_string());
    Vec::from_iter(["outcome", "reason", "error"].iter().filter_map(|key| line[key].as_str())).join(": ")
}

#[track_caller]
fn logged_where(gateway: &Gateway, is_wanted: impl Fn(&Value) -> bool) -> Value {
    let mut found = None;
    wait_until("a line in the access log", || {
        let log = std::fs::read_to_string(gateway.folder.path("log")).unwrap_or_default();
        found = log.lines().filter_map(|line| serde_json::from_str(line).ok()).rfind(&is_wanted);
        found.is_some()
    });
    found.unwrap()
}

#[track_caller]
fn assert_denied(fate: String, why: &str) {
    assert!(
        fate.starts_with("denied: ") && fate.contains(why),
        "expected a denial for {why:?}, got {fate:?}"
    );
}

/// A connection that a [`Backend::named`] has answered.
#[track_caller]
fn hold(gateway: &Gateway, host: &str) -> Peer {
    let hello = hello(host);
    let client = gateway.open(&hello);
    client.greeting().expect(host);
    client.expect(hello);
    client
}

/// Each address that `explain --live` has for the host, with its state, in order.
#[track_caller]
fn verdicts(gateway: &Gateway, host: &str) -> Vec<String> {
    let explained = gateway.ask(&["explain", host, "--live", "--json"]).json();
    let states = explained["destinations"][0]["states"].as_array().unwrap().iter();
    let verdict = |row: &Value| format!("{} {}", row["address"], row["state"]).replace('"', "");
    let mut verdicts = Vec::from_iter(states.map(verdict));
    verdicts.sort();
    verdicts
}

fn regex(pattern: &str) -> Rule {
    Rule::matching(json!([{"sniRegex": pattern}])).to("named").action("allow", [LOOPBACK])
}
