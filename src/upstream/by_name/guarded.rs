//! The declared endpoints that some clients are kept from. A dial by name would otherwise be a side door to them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use foldhash::HashMap;

use super::Caller;
use crate::model::{Barred, ClientSet, Endpoints, GuardedDestination, Host, inner_ipv4};
use crate::upstream::pool::Pool;

#[derive(Default)]
pub struct GuardedServers {
    by_address: HashMap<(IpAddr, u16), Vec<Welcome>>,
    /// A declared name counts as well as its addresses, since another lookup of it may give others.
    by_name: HashMap<Box<str>, Vec<(u16, Welcome)>>,
    /// Until DNS has given a declared name an address, or has denied it, any address at its port may be its own.
    by_port: HashMap<u16, Vec<Welcome>>,
}

#[derive(Clone)]
struct Welcome {
    clients: Arc<ClientSet>,
    takes_any_hello: bool,
}

impl Welcome {
    fn keeps_out(&self, client: IpAddr, is_http: bool) -> bool {
        !self.clients.contains(client) && (is_http || !self.takes_any_hello)
    }
}

impl GuardedServers {
    /// `pool` is that of the destination.
    pub fn add(&mut self, guarded: &GuardedDestination, pool: &Pool, written: &Endpoints) {
        let welcome = Welcome { clients: guarded.welcome.clone(), takes_any_hello: guarded.takes_any_hello };
        let members = pool.members.load();
        for addr in members.list.iter().filter_map(|member| member.endpoint.addr.as_ip()) {
            self.by_address.entry(key(addr)).or_default().push(welcome.clone());
        }
        for alias in written.aliases.get(&pool.spec.backend.id).into_iter().flat_map(|all| all.iter()) {
            let addr = SocketAddr::new(alias.ip(), pool.spec.http_port.unwrap_or(alias.port()));
            self.by_address.entry(key(addr)).or_default().push(welcome.clone());
        }
        for target in pool.spec.targets(&members.written) {
            let Host::Name(name) = &target.host else { continue };
            let port = pool.spec.http_port.unwrap_or(target.port);
            self.by_name.entry(name.trim_end_matches('.').into()).or_default().push((port, welcome.clone()));
            if members.resolving || members.is_in_doubt {
                self.by_port.entry(port).or_default().push(welcome.clone());
            }
        }
    }

    pub(super) fn keeps_name_from(&self, host: &Host, port: u16, caller: &Caller<'_>) -> bool {
        let Host::Name(name) = host else { return false };
        let mut all = self.by_name.get(name).into_iter().flatten();
        all.any(|(at, welcome)| *at == port && welcome.keeps_out(caller.ip, caller.http.is_some()))
    }

    pub fn judge_address(&self, addr: SocketAddr, client: IpAddr, is_http: bool) -> Result<(), Barred> {
        let keeps_out = |all: &Vec<Welcome>| all.iter().any(|welcome| welcome.keeps_out(client, is_http));
        if self.by_address.get(&key(addr)).is_some_and(keeps_out) {
            Err(Barred::Guarded)
        } else if self.by_port.get(&addr.port()).is_some_and(keeps_out) {
            Err(Barred::MaybeGuarded)
        } else {
            Ok(())
        }
    }
}

/// One spelling for each server. A connect to the unspecified address arrives at loopback.
fn key(addr: SocketAddr) -> (IpAddr, u16) {
    let ip = match inner_ipv4(addr.ip()) {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        ip => ip,
    };
    (ip, addr.port())
}
