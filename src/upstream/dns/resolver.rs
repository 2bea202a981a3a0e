//! Looks a name up once: in the hosts file, and then in DNS.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::watch;

use super::search::{LookupFailure, search};
use super::system::SystemFiles;
use crate::sys::task::Task;
use crate::telemetry::log::throttled;
use crate::upstream::budget::BudgetTicket;

pub struct Resolver {
    pub(super) files: watch::Receiver<SystemFiles>,
    _poll: Task,
}

#[derive(Clone, Default, PartialEq)]
pub struct DnsAnswer {
    /// Sorted. Each has port 0, and a link-local one has its interface.
    pub addresses: Vec<SocketAddr>,
    /// The name that DNS gave them for, with its search domain. `None` if they come from this machine.
    pub full_name: Option<String>,
}

impl Resolver {
    /// `nameservers` replace the system's, if there are any.
    pub fn start(nameservers: Vec<SocketAddr>, runtime: &Handle) -> Self {
        let (files, poll) = SystemFiles::watch(nameservers, runtime);
        Self { files, _poll: poll }
    }

    /// Gives the answer and its TTL. A family whose lookup fails keeps the addresses that `previous` has.
    pub async fn lookup(
        &self,
        name: &str,
        previous: &DnsAnswer,
        mut ticket: BudgetTicket<'_>,
    ) -> Result<(DnsAnswer, Duration), LookupFailure> {
        if let Some(listed) = self.files.borrow().hosts.get(name) {
            return Ok((DnsAnswer::new(listed, None), Duration::MAX));
        }
        // The wait may be long, so `resolv.conf` is read after it.
        ticket.wait().await;
        let conf = self.files.borrow().conf.clone();
        // Most names are between two lookups at any time. Without the box, each would hold the memory of a search.
        let mut found = Box::pin(search(name, previous.full_name.as_deref(), &conf, &mut ticket)).await?;
        if let Some(error) = found.other_family
            && previous.full_name.as_ref() == Some(&found.full_name)
        {
            let has_ipv4 = found.addresses.iter().any(IpAddr::is_ipv4);
            let kept: Vec<_> =
                previous.addresses.iter().map(SocketAddr::ip).filter(|ip| ip.is_ipv4() != has_ipv4).collect();
            if !kept.is_empty() {
                throttled!(warn, %name, %error, "can't resolve one address family of an endpoint");
            }
            found.addresses.extend(kept);
        }
        Ok((DnsAnswer::new(&found.addresses, Some(found.full_name)), found.ttl))
    }
}

impl DnsAnswer {
    fn new(ips: &[IpAddr], full_name: Option<String>) -> Self {
        let mut addresses: Vec<_> = ips.iter().map(|&ip| SocketAddr::new(ip, 0)).collect();
        addresses.sort();
        Self { addresses, full_name }
    }
}
