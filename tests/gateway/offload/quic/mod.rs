//! Offload of QUIC sessions, in the lab.

mod declined;
mod forwarded;
mod operating;
mod others;

use std::net::{IpAddr, SocketAddr};

use serde_json::Value;

use super::{FAMILIES, counter, forget_rules, nft};
use crate::harness::*;
use crate::quic::wire::{self, DROPPED, HOST, Udp, initial, long, short};

const ID: &[u8] = b"backend1";
const FLOWS: &str = "snigate_quic_offload_flows";

/// A gateway that offloads, and one backend.
struct Site {
    gateway: Gateway,
    backend: Udp,
    address: SocketAddr,
}

/// A client, with the id that its backend gave and the address that its backend sees.
struct Session {
    client: Udp,
    id: &'static [u8],
    seen: SocketAddr,
}

impl Site {
    fn new() -> Self {
        Self::between(FAMILIES[0])
    }

    fn between(addresses: (IpAddr, IpAddr)) -> Self {
        Self::with(addresses, &["--offload=all"], |ingress, deployment| yaml![ingress, deployment])
    }

    /// `manifests` may add to the ingress, which has a wildcard address, and to the DeploymentConfig.
    fn with(
        (front, back): (IpAddr, IpAddr),
        flags: &[&str],
        manifests: impl Fn(Manifest, Manifest) -> String,
    ) -> Self {
        let backend = socket_on(if back.is_loopback() { "gateway" } else { "backend" }, (back, 0).into());
        let port = free_address().port();
        let ingress = wire::ingress().listen([format!(":{port}")]);
        let options =
            Gateway::options().workers(3).args(flags).args(&["--access-log=log", "--control=control"]);
        let gateway = options.start(yaml![
            manifests(ingress, wire::deployment("shop", [backend.address()])),
            Manifest::route("shop", [Rule::host(HOST).to("shop")]),
        ]);
        Self { gateway, backend, address: (front, port).into() }
    }

    #[track_caller]
    fn session(&self, id: &'static [u8]) -> Session {
        Session::open(client_of(self.address), id, &self.backend)
    }

    /// No datagram can pass a stopped process, unless the kernel forwards it.
    #[track_caller]
    fn assert_offloaded(&self, session: &Session) {
        self.gateway.process.while_stopped(|| session.chat(&self.backend));
    }

    /// Checks that the session works until it is counted for `reason`, and that the gateway's sockets carry it.
    #[track_caller]
    fn assert_relayed(&self, session: &Session, reason: &str) {
        wait_until(reason, || {
            session.chat(&self.backend);
            self.result(reason) > 0
        });
        let before = datagrams_read();
        session.chat(&self.backend);
        // A backend on loopback reads on the same machine.
        assert_eq!(datagrams_read() - before, 2 + u64::from(session.seen.ip().is_loopback()));
        assert_eq!(self.listed(session)["offloaded"], false);
    }

    /// Has the session talk until the kernel forwards it.
    #[track_caller]
    fn wait_until_offloaded(&self, session: &Session) {
        wait_until("the session to be offloaded", || {
            session.chat(&self.backend);
            self.listed(session)["offloaded"] == true
        });
        self.assert_offloaded(session);
    }

    fn result(&self, result: &str) -> u64 {
        self.gateway.metric("snigate_quic_offload_total", &[("result", result)])
    }

    /// The oldest session at this one's address, as `/connections` has it.
    #[track_caller]
    fn listed(&self, session: &Session) -> Value {
        let all = self.gateway.json("/connections");
        let mut all = all["connections"].as_array().unwrap().iter();
        all.find(|open| open["client"] == session.client.address().to_string()).unwrap().clone()
    }
}

impl Session {
    /// Plays a handshake, and one round trip for the programs to see.
    #[track_caller]
    fn open(client: Udp, id: &'static [u8], backend: &Udp) -> Self {
        let seen = client.establish(HOST, id, backend);
        let session = Self { client, id, seen };
        session.chat(backend);
        session
    }

    #[track_caller]
    fn chat(&self, backend: &Udp) {
        assert_eq!(self.client.chat(self.id, backend), self.seen);
    }
}

fn socket_on(machine: &str, address: SocketAddr) -> Udp {
    lab::within(machine, || Udp::at(address))
}

fn client_of(gateway: SocketAddr) -> Udp {
    let any: IpAddr = if gateway.is_ipv4() { [0; 4].into() } else { [0; 16].into() };
    let client = socket_on("client", (any, 0).into());
    client.0.connect(gateway).unwrap();
    client
}

/// How many datagrams the sockets of the gateway's machine have read.
fn datagrams_read() -> u64 {
    ["UdpInDatagrams", "Udp6InDatagrams"].into_iter().map(|name| counter("gateway", name)).sum()
}

/// From the client, and to it.
fn bytes(gateway: &Gateway) -> [u64; 2] {
    ["in", "out"].map(|direction| gateway.metric("snigate_bytes_total", &[("direction", direction)]))
}

/// The same of one session, by its entry in `/connections` or the access log.
fn bytes_in(record: &Value) -> [u64; 2] {
    ["bytesIn", "bytesOut"].map(|key| record[key].as_u64().unwrap())
}

/// What one [`Session::chat`] adds to [`bytes`].
fn chat_bytes() -> [u64; 2] {
    [short(ID, "from the client"), short(b"", "from the backend")].map(|datagram| datagram.len() as u64)
}
