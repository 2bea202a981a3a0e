//! Resolves endpoints' names as glibc does with `hosts: files dns`. [`Resolver::lookup`] looks a name up once, and
//! [`follow`] keeps its answer fresh.
//!
//! The C library can't serve: it hides TTLs, blocks a thread for each lookup, and is musl in the static build. Nor can
//! hickory's resolver, which gives all nameservers one timeout together, stops at the first REFUSED, and lets an outage
//! move a name to a later search domain.

mod exchange;
mod search;
mod system;

use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::ops::Range;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::{Notify, watch};

use self::search::{LookupError, LookupFailure, ask_absolute, search};
use self::system::SystemFiles;
use crate::model::{DnsSettings, Host, ObjectId, ScopedIp};
use crate::sys;
use crate::sys::task::Task;
use crate::telemetry::log::throttled;
use crate::upstream::budget::{Budget, BudgetTicket};

/// A TTL is followed within these bounds.
const REFRESH: Range<Duration> = Duration::from_secs(1)..Duration::from_secs(30);
/// The pause after a failed lookup doubles up to this.
const LONGEST_RETRY: Duration = Duration::from_secs(5);
/// A name loses its addresses once it has been said this often not to exist. One such answer may be a glitch, but
/// the addresses may soon be somebody else's.
const DENIALS: u32 = 2;
/// An interface that is made again has a new index.
const INTERFACE_REFRESH: Duration = Duration::from_secs(5);

/// Looks a name up in the hosts file, and then in DNS.
pub struct Resolver {
    files: watch::Receiver<SystemFiles>,
    _poll: Task,
}

#[derive(Clone, Default, PartialEq)]
pub struct DnsAnswer {
    /// Sorted. Each has port 0, and a link-local one has its interface.
    pub addresses: Vec<SocketAddr>,
    /// The name that DNS gave them for, with its search domain. `None` if they come from this machine.
    pub full_name: Option<String>,
    /// It has no address only because its lookups fail.
    pub is_in_doubt: bool,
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
        settings: &DnsSettings,
        previous: &DnsAnswer,
        mut ticket: BudgetTicket<'_>,
    ) -> Result<(DnsAnswer, Duration), LookupFailure> {
        if let Some(listed) = self.listed(name, settings) {
            return Ok((DnsAnswer::new(&listed, None), Duration::MAX));
        }
        // The wait may be long, so `resolv.conf` is read after it.
        ticket.wait().await;
        let conf = self.files.borrow().conf.clone().with(settings);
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

    /// For a name that a client has chosen, to which no search domain applies. The client waits for `patience`.
    /// Gives how long the outcome holds.
    pub async fn lookup_absolute(
        &self,
        name: &str,
        settings: &DnsSettings,
        patience: Duration,
    ) -> (Result<Vec<IpAddr>, LookupError>, Duration) {
        if let Some(listed) = self.listed(name, settings) {
            return (Ok(listed), REFRESH.start);
        }
        let conf = self.files.borrow().conf.clone().with(settings);
        ask_absolute(name, &conf, patience).await
    }

    /// What the hosts file has for the name. A backend with nameservers of its own asks only those.
    fn listed(&self, name: &str, settings: &DnsSettings) -> Option<Vec<IpAddr>> {
        let files = self.files.borrow();
        let listed = files.hosts.get(name).filter(|_| settings.nameservers.is_empty())?;
        Some(Vec::from_iter(listed.iter().copied().filter(|ip| settings.takes(*ip))))
            .filter(|ips| !ips.is_empty())
    }
}

impl DnsAnswer {
    fn new(ips: &[IpAddr], full_name: Option<String>) -> Self {
        let mut addresses: Vec<_> = ips.iter().map(|&ip| SocketAddr::new(ip, 0)).collect();
        addresses.sort();
        Self { addresses, full_name, is_in_doubt: false }
    }
}

pub enum NameUpdate {
    /// The first result, or a change.
    Answer(DnsAnswer),
    /// Why a lookup failed. It is reported before the change that it leads to.
    Failed(String),
}

/// Looks a declared endpoint's host up again and again, and decides which addresses it has in between.
/// Starts from `answer`, and keeps the last one while lookups fail. Lookups use `owner`'s share of `budget`.
/// `doubts` brings the next lookup forward.
pub async fn follow(
    resolver: &Resolver,
    (host, settings): &(Host, DnsSettings),
    mut answer: DnsAnswer,
    budget: &Budget,
    mut owner: watch::Receiver<ObjectId>,
    doubts: &Notify,
    report: impl Fn(NameUpdate),
) {
    let mut files = resolver.files.clone();
    let mut reported = None;
    let mut denials = 0;
    let mut retry = REFRESH.start;
    loop {
        files.mark_unchanged();
        let next_second = tokio::time::Instant::now() + REFRESH.start;
        let outcome = match host {
            Host::Name(name) => {
                resolver.lookup(name, settings, &answer, BudgetTicket::new(budget, &mut owner)).await
            }
            Host::Scoped(scoped) => on_interface(scoped),
            _ => return,
        };
        let pause = match outcome {
            Ok((fresh, ttl)) => {
                answer = fresh;
                denials = 0;
                retry = REFRESH.start;
                ttl.clamp(REFRESH.start, REFRESH.end)
            }
            Err(LookupFailure { error, is_denial }) => {
                throttled!(warn, name = %host, %error, "can't resolve an endpoint");
                report(NameUpdate::Failed(error.to_string()));
                // An address that has left the hosts file is gone, even if DNS can't be reached.
                let is_gone = is_denial || answer.full_name.is_none();
                denials = DENIALS.min(denials + u32::from(is_gone));
                if denials == DENIALS {
                    answer = DnsAnswer::default();
                }
                answer.is_in_doubt = answer.addresses.is_empty() && !is_denial;
                let longer = LONGEST_RETRY.min(retry * 2);
                std::mem::replace(&mut retry, longer)
            }
        };
        if reported.as_ref() != Some(&answer) {
            report(NameUpdate::Answer(reported.insert(answer.clone()).clone()));
        }
        let doubted = async {
            doubts.notified().await;
            tokio::time::sleep_until(next_second).await;
        };
        tokio::select! {
            () = doubted => {}
            () = tokio::time::sleep(pause) => {}
            Ok(()) = files.changed() => {}
        }
    }
}

fn on_interface(ScopedIp { ip, zone }: &ScopedIp) -> Result<(DnsAnswer, Duration), LookupFailure> {
    let absent =
        |error| LookupFailure { error: LookupError::Interface(zone.clone(), error), is_denial: true };
    let address = SocketAddrV6::new(*ip, 0, 0, sys::interface_index(zone).map_err(absent)?);
    Ok((DnsAnswer { addresses: vec![address.into()], ..DnsAnswer::default() }, INTERFACE_REFRESH))
}
