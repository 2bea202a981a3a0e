//! Judges an address by what this machine has: its interfaces, its local routes, and the gateway's listeners.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use ipnet::IpNet;

use crate::model::{Barred, ListenAddr, OwnAddresses, Reach, inner_ipv4};
use crate::sys;
use crate::sys::task::locked;

/// The interfaces are listed for a lookup, unless that was done this recently.
const INTERFACES_FRESH: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Machine {
    pub listeners: ArcSwap<Vec<ListenAddr>>,
    interfaces: Mutex<Option<(Instant, Arc<OwnAddresses>)>>,
}

impl Machine {
    pub fn interfaces(&self) -> io::Result<Arc<OwnAddresses>> {
        let mut known = locked(&self.interfaces);
        if let Some((_, own)) = known.as_ref().filter(|(at, _)| at.elapsed() < INTERFACES_FRESH) {
            return Ok(own.clone());
        }
        Ok(known.insert((Instant::now(), own_addresses()?.into())).1.clone())
    }

    /// Without a `reach`, only the gateway's own listeners are barred.
    pub fn judge(&self, addr: SocketAddr, reach: Option<&Reach>, own: &OwnAddresses) -> Result<(), Barred> {
        let ip = addr.ip();
        let inner = inner_ipv4(ip);
        let is_own = inner.is_loopback() || inner.is_unspecified() || own.has(inner) || own.has(ip);
        let arrives_at = |listener: &ListenAddr| {
            let mut forms = [ip, inner].into_iter().map(|ip| ListenAddr::One((ip, addr.port()).into()));
            listener.port() == addr.port()
                && (inner.is_unspecified() || forms.any(|form| listener.covers(form)))
        };
        if is_own && self.listeners.load().iter().any(arrives_at) {
            return Err(Barred::OwnListener);
        }
        reach.map_or(Ok(()), |reach| reach.judge(ip, own))
    }

    /// Judges an address once more as the machine's own, if its route says that it is. That takes system calls.
    pub fn judge_route(&self, addr: SocketAddr, reach: Option<&Reach>) -> io::Result<Result<(), Barred>> {
        let as_own = || self.judge(addr, reach, &OwnAddresses(vec![addr.ip().into()]));
        Ok(if sys::route::is_local(addr.ip())? { as_own() } else { Ok(()) })
    }
}

pub fn own_addresses() -> io::Result<OwnAddresses> {
    let network = |interface: if_addrs::Interface| {
        let (ip, length) = match interface.addr {
            if_addrs::IfAddr::V4(addr) => (IpAddr::from(addr.ip), addr.prefixlen),
            if_addrs::IfAddr::V6(addr) => (IpAddr::from(addr.ip), addr.prefixlen),
        };
        IpNet::new(ip, length).ok()
    };
    Ok(OwnAddresses(if_addrs::get_if_addrs()?.into_iter().filter_map(network).collect()))
}
