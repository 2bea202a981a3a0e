//! Whatever stands between the clients and the backend.

pub mod gateway;
pub mod manifests;
pub mod peer;
pub mod process;

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::Serialize;
use tempfile::TempDir;

use self::gateway::Gateway;
use self::peer::Peer;
use self::process::Process;
use crate::backend::{Backend, Lookups};
use crate::host::namespace;
use crate::host::usage::Family;
use crate::load::{Load, Names, Target};
use crate::names::{Answers, Dial, Routes};

/// A contender that isn't running yet.
#[derive(Clone)]
pub struct Entry {
    pub name: String,
    pub kind: Kind,
    /// A contender to compare this one with, besides the best peer.
    pub baseline: Option<String>,
}

#[derive(Clone)]
pub enum Kind {
    Gateway(Gateway, Setting),
    Peer(Peer, Setting),
    /// nftables' `dnat` with `masquerade`, which reads no name: the limit for offload.
    Nat,
    /// No proxy: shows what the generator alone can do.
    Direct,
    /// Somebody else's gateway, with a backend of its own behind it.
    Remote {
        address: SocketAddr,
        name: String,
    },
}

/// How a proxy is set up, whichever it is.
#[derive(Clone, Copy)]
pub struct Setting {
    pub core: usize,
    pub routes: Routes,
    /// How many connections it must have room for.
    pub connections: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Subject,
    Peer,
    Limit,
    Direct,
}

/// A running contender. Each has its own backend, so that none inherits another's TIME_WAITs.
pub struct Contender {
    pub entry: Entry,
    pub target: Target,
    proxy: Option<(Process, TempDir)>,
    backend: Option<Backend>,
    /// The admin address of a gateway that offloads.
    pub offloading: Option<SocketAddr>,
}

impl Entry {
    pub fn new(name: impl Into<String>, kind: Kind) -> Self {
        Self { name: name.into(), kind, baseline: None }
    }

    pub fn against(self, baseline: &Self) -> Self {
        Self { baseline: Some(baseline.name.clone()), ..self }
    }

    pub fn role(&self) -> Role {
        match self.kind {
            Kind::Gateway(..) | Kind::Remote { .. } => Role::Subject,
            Kind::Peer(..) => Role::Peer,
            Kind::Nat => Role::Limit,
            Kind::Direct => Role::Direct,
        }
    }

    /// `None` unless it is a proxy that the load test sets up.
    pub fn routes(&self) -> Option<Routes> {
        match &self.kind {
            Kind::Gateway(_, setting) | Kind::Peer(_, setting) => Some(setting.routes),
            Kind::Nat | Kind::Direct | Kind::Remote { .. } => None,
        }
    }

    pub fn version(&self) -> Option<String> {
        match &self.kind {
            Kind::Gateway(gateway, _) => process::version(&gateway.program, "--version"),
            Kind::Peer(peer, _) => peer.version(),
            Kind::Nat | Kind::Direct | Kind::Remote { .. } => None,
        }
    }

    pub fn start(&self) -> Result<Contender> {
        self.try_start().with_context(|| format!("can't start {}", self.name))
    }

    fn dial(&self) -> Dial {
        self.routes().map_or(Dial::Declared, |routes| routes.dial)
    }

    fn try_start(&self) -> Result<Contender> {
        let backend = match self.dial() {
            Dial::Declared => Backend::beside_the_clients()?,
            Dial::ByName => Backend::with_nameserver(Answers::Usual)?,
            Dial::Flooded { answers, .. } => Backend::with_nameserver(answers)?,
        };
        let folder = TempDir::with_prefix("snigate-loadtest-")?;
        let entry = self.clone();
        let mut offloading = None;
        let ((process, address), setting) = match &self.kind {
            Kind::Gateway(gateway, setting) => {
                let (process, address, admin) = gateway.start(setting, folder.path(), backend.address())?;
                offloading = admin;
                ((process, address), setting)
            }
            Kind::Peer(peer, setting) => (peer.start(setting, folder.path(), backend.address())?, setting),
            Kind::Nat | Kind::Direct => {
                let mut address = backend.address();
                if let Kind::Nat = self.kind {
                    address.set_ip(namespace::new_nat()?);
                }
                let target = Target::new(address, Routes::exact(1).hosts().collect());
                return Ok(Contender { entry, target, proxy: None, backend: Some(backend), offloading });
            }
            Kind::Remote { address, name } => {
                let target = Target::new(*address, vec![name.clone()]);
                return Ok(Contender { entry, target, proxy: None, backend: None, offloading });
            }
        };
        let mut target = Target::new(address, setting.routes.hosts().collect());
        if let Dial::Flooded { answers, .. } = setting.routes.dial {
            target.names = Names::New(answers);
        }
        Ok(Contender { entry, target, proxy: Some((process, folder)), backend: Some(backend), offloading })
    }
}

impl Contender {
    pub fn load(&mut self) -> Result<Load<'_>> {
        Load::new(&mut self.target, self.backend.as_mut())
    }

    /// The proxy's processes, if it is one that we started.
    pub fn family(&self) -> Option<Family> {
        self.proxy.as_ref().map(|(process, _)| Family::of(process.id()))
    }

    /// What the proxy has asked its nameserver so far, if it dials by name.
    pub fn lookups(&self) -> Option<Lookups> {
        self.backend.as_ref()?.lookups()
    }

    /// The folder of snigate's manifests.
    pub fn config(&self) -> Result<PathBuf> {
        Ok(self.proxy.as_ref().context("no process")?.1.path().join(manifests::FOLDER))
    }

    pub fn last_words(&self) -> String {
        self.proxy.as_ref().map(|(process, _)| process.last_words()).unwrap_or_default()
    }
}
