//! `loadtest` without a command: snigate against its peers, or a gateway of the user's.

use std::net::{SocketAddr, ToSocketAddrs};
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use rustls::pki_types::DnsName;

use super::common::{Common, SNIGATE_VARIABLE, capacity};
use crate::contender::gateway::Gateway;
use crate::contender::peer::PEERS;
use crate::contender::{Entry, Kind, Setting};
use crate::host::namespace;
use crate::names::Routes;
use crate::workload::Workload;

const SNIGATE: &str = "snigate";
const NAT: &str = "nat";
const DIRECT: &str = "direct";

#[derive(clap::Args)]
pub struct Compare {
    /// The workloads to run [default: all]
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    only: Vec<Workload>,

    /// Who takes part, besides any --variant [default: all that are installed]
    #[arg(long, value_name = "A,B", value_delimiter = ',', value_parser = built_in_names())]
    contenders: Vec<String>,

    /// Add another snigate binary, or other flags for `run`; without PATH, the same binary
    #[arg(long = "variant", value_name = "NAME=PATH [FLAGS]", value_parser = Variant::parse)]
    variants: Vec<Variant>,

    /// Add snigate with all five guards on every rule
    #[arg(long)]
    guards: bool,

    /// Put each proxy in a namespace of its own, count all CPU, and let snigate offload (needs root, clang and nft)
    #[arg(long, conflicts_with_all = ["no_namespace", "guards", "rate"])]
    offload: bool,

    /// TCP's congestion control, for the load and every contender [default: the machine's]
    #[arg(long, value_name = "NAME", conflicts_with_all = ["no_namespace", "target"])]
    congestion_control: Option<String>,

    /// How many names each proxy routes; clients use them all
    #[arg(long, value_name = "N", default_value = "1")]
    routes: NonZeroUsize,

    /// How many connections the idle workload holds
    #[arg(long, value_name = "N", default_value = "3000")]
    idle_connections: NonZeroUsize,

    /// Start nothing, and load this gateway of yours, which routes --sni to `loadtest backend`
    #[arg(long, value_name = "ADDR", value_parser = resolve, requires = "sni")]
    #[arg(conflicts_with_all = ["contenders", "variants", "guards", "routes", "offload"])]
    target: Option<SocketAddr>,

    /// The server name to ask --target for
    #[arg(long, value_name = "NAME", value_parser = parse_name, requires = "target")]
    sni: Option<String>,

    #[command(flatten)]
    common: Common,
}

#[derive(Clone)]
struct Variant {
    name: String,
    program: Option<PathBuf>,
    flags: Vec<String>,
}

impl Compare {
    pub fn run(self) -> Result<()> {
        let workloads: Vec<_> = Workload::value_variants()
            .iter()
            .copied()
            .filter(|workload| self.only.is_empty() || self.only.contains(workload))
            .collect();
        let idle = self.idle_connections.get();
        if let Some((address, name)) = self.target.zip(self.sni.clone()) {
            let entry = Entry::new(address.to_string(), Kind::Remote { address, name });
            return self.common.measure(&[entry], &workloads, idle, None);
        }

        let needs_snigate = self.wants(SNIGATE)
            || self.guards
            || self.variants.iter().any(|variant| variant.program.is_none());
        let snigate = needs_snigate.then(|| self.common.subject.snigate_with(self.offload)).transpose()?;
        if self.offload {
            namespace::enter_split(snigate.as_deref().map(|path| (SNIGATE_VARIABLE, path)))?;
        }
        let cores = self.common.subject.isolate(snigate.as_deref())?;
        self.congestion_control.as_deref().map(namespace::set_congestion_control).transpose()?;
        let setting = Setting {
            core: cores.proxy,
            routes: Routes::exact(self.routes.get()),
            connections: capacity(idle),
        };
        let entries = self.entries(snigate, setting)?;
        self.common.measure(&entries, &workloads, idle, Some(cores))
    }

    fn entries(&self, snigate: Option<PathBuf>, setting: Setting) -> Result<Vec<Entry>> {
        let gateway = |program: Option<PathBuf>, flags| -> Result<Kind> {
            let program = program.or(snigate.clone()).context("no snigate binary")?;
            Ok(Kind::Gateway(Gateway::new(program, flags), setting))
        };
        let mut entries = Vec::new();
        if self.wants(SNIGATE) && self.offload {
            let offloading = Entry::new(SNIGATE, gateway(None, vec!["--offload=all".to_owned()])?);
            entries.push(Entry { baseline: self.wants(NAT).then(|| NAT.to_owned()), ..offloading });
            entries.push(Entry::new("relay", gateway(None, Vec::new())?));
        } else if self.wants(SNIGATE) {
            entries.push(Entry::new(SNIGATE, gateway(None, Vec::new())?));
        }
        if let Some(program) = snigate.clone().filter(|_| self.guards) {
            let guarded = Gateway { is_guarded: true, ..Gateway::new(program, Vec::new()) };
            let baseline = entries.first().map(|first| first.name.clone());
            entries.push(Entry {
                name: "guarded".to_owned(),
                kind: Kind::Gateway(guarded, setting),
                baseline,
            });
        }
        for Variant { name, program, flags } in self.variants.iter().cloned() {
            ensure!(entries.iter().all(|entry| entry.name != name), "two variants are named {name}");
            let baseline = entries.first().map(|first| first.name.clone());
            entries.push(Entry { name, kind: gateway(program, flags)?, baseline });
        }
        for (name, peer) in PEERS.into_iter().filter(|(name, _)| self.wants(name)) {
            if peer.is_installed() {
                entries.push(Entry::new(name, Kind::Peer(peer, setting)));
            } else {
                ensure!(self.contenders.is_empty(), "{name} isn't installed");
                eprintln!("leaving out {name}, which isn't installed");
            }
        }
        if self.wants(NAT) && (self.offload || !self.contenders.is_empty()) {
            entries.push(Entry::new(NAT, Kind::Nat));
        }
        if self.wants(DIRECT) || self.offload {
            entries.push(Entry::new(DIRECT, Kind::Direct));
        }
        Ok(entries)
    }

    fn wants(&self, name: &str) -> bool {
        self.contenders.is_empty() || self.contenders.iter().any(|wanted| wanted == name)
    }
}

impl Variant {
    fn parse(text: &str) -> Result<Self> {
        let (name, command) = text.split_once('=').context("expected NAME=PATH [FLAGS]")?;
        ensure!(!name.is_empty(), "the name is missing");
        ensure!(!built_in_names().contains(&name), "the name {name} is taken");
        let mut words = command.split_whitespace().map(str::to_owned).peekable();
        let program = words.next_if(|word| !word.starts_with('-')).map(PathBuf::from);
        Ok(Self { name: name.to_owned(), program, flags: words.collect() })
    }
}

fn built_in_names() -> Vec<&'static str> {
    [SNIGATE, NAT, DIRECT].into_iter().chain(PEERS.map(|(name, _)| name)).collect()
}

fn resolve(text: &str) -> Result<SocketAddr> {
    text.to_socket_addrs()?.next().context("the name has no address")
}

fn parse_name(text: &str) -> Result<String> {
    DnsName::try_from(text)?;
    Ok(text.to_owned())
}
