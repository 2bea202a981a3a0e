//! Looks an endpoint's host up again and again, and decides which addresses stand in between.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::ops::Range;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::error::LookupError;
use super::search::{Miss, Turn, search};
use super::system::System;
use crate::model::ObjectId;
use crate::model::address::{Host, ScopedIp};
use crate::sys;
use crate::sys::task::Task;
use crate::telemetry::log::throttled;
use crate::upstream::budget::Budget;

/// A TTL is followed within these bounds.
const REFRESH: Range<Duration> = Duration::from_secs(1)..Duration::from_secs(30);
/// How soon a failed lookup is tried again, at the most.
const LONGEST_RETRY: Duration = Duration::from_secs(5);
/// A name that is said not to exist keeps its addresses this long, in case that is a glitch. After
/// that they go, since they may come to be somebody else's.
const DENIAL_HOLD: Duration = Duration::from_secs(30);
/// An interface that is made again has a new index.
const INTERFACE_REFRESH: Duration = Duration::from_secs(5);
const LOOKUPS_PER_SECOND: u32 = 2000;

pub struct Dns {
    system: watch::Receiver<System>,
    budget: Budget,
    _poll: Task,
}

pub enum Update {
    /// The first result, or a change.
    Answer(Answer),
    /// The cause of a failed lookup. It comes before the change that it leads to.
    Failed(String),
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Answer {
    /// Their ports are 0.
    pub addresses: Vec<SocketAddr>,
    /// The name that DNS gave them for, unless they come from this machine.
    full_name: Option<String>,
}

impl Dns {
    /// `nameservers` replace the system's, if there are any.
    pub fn start(nameservers: Vec<SocketAddr>, runtime: &Handle) -> Self {
        let (system, poll) = System::watch(nameservers, runtime);
        Self { system, budget: Budget::new(LOOKUPS_PER_SECOND), _poll: poll }
    }

    /// While lookups fail, the last answer stands, which at first is `standing`. They wait for the turn of the backend `payer`.
    pub async fn follow(
        &self,
        host: &Host,
        mut standing: Answer,
        mut payer: watch::Receiver<ObjectId>,
        report: impl Fn(Update),
    ) {
        let mut system = self.system.clone();
        let mut reported = None;
        let (mut denied_since, mut retry) = (None, REFRESH.start);
        loop {
            system.mark_unchanged();
            let outcome = match host {
                Host::Name(name) => self.lookup(name, &standing, Turn::new(&self.budget, &mut payer)).await,
                Host::Scoped(scoped) => on_interface(scoped),
                Host::Ip(ip) => Ok((Answer::new(&[*ip], None), REFRESH.end)),
            };
            let pause = match outcome {
                Ok((answer, ttl)) => {
                    (standing, denied_since, retry) = (answer, None, REFRESH.start);
                    ttl.clamp(REFRESH.start, REFRESH.end)
                }
                Err(Miss { error, is_denial }) => {
                    throttled!(warn, name = %host, %error, "can't resolve an endpoint");
                    report(Update::Failed(error.to_string()));
                    // What this machine no longer has isn't kept for the sake of a nameserver's outage.
                    let is_gone = is_denial || standing.full_name.is_none();
                    denied_since = is_gone.then(|| denied_since.unwrap_or_else(Instant::now));
                    if denied_since.is_some_and(|since| since.elapsed() >= DENIAL_HOLD) {
                        standing = Answer::default();
                    }
                    let pause = retry;
                    retry = LONGEST_RETRY.min(retry * 2);
                    pause
                }
            };
            if reported.as_ref() != Some(&standing) {
                report(Update::Answer(reported.insert(standing.clone()).clone()));
            }
            tokio::select! {
                () = tokio::time::sleep(pause) => {}
                Ok(()) = system.changed() => {}
            }
        }
    }

    async fn lookup(
        &self,
        name: &str,
        standing: &Answer,
        mut turn: Turn<'_>,
    ) -> Result<(Answer, Duration), Miss> {
        if let Some(listed) = self.system.borrow().hosts.get(name) {
            return Ok((Answer::new(listed, None), REFRESH.end));
        }
        // The wait may be long, so the settings are read after it.
        turn.wait().await;
        let conf = self.system.borrow().conf.clone();
        // Most names are asleep at any time, and would each hold the memory of a search.
        let mut found = Box::pin(search(name, standing.full_name.as_deref(), &conf, &mut turn)).await?;
        if let Some(error) = found.other_family
            && standing.full_name.as_ref() == Some(&found.full_name)
        {
            let has_ipv4 = found.addresses.iter().any(IpAddr::is_ipv4);
            let kept: Vec<_> =
                standing.addresses.iter().map(SocketAddr::ip).filter(|ip| ip.is_ipv4() != has_ipv4).collect();
            if !kept.is_empty() {
                throttled!(warn, %name, %error, "can't resolve one address family of an endpoint");
            }
            found.addresses.extend(kept);
        }
        Ok((Answer::new(&found.addresses, Some(found.full_name)), found.ttl))
    }
}

impl Answer {
    fn new(ips: &[IpAddr], full_name: Option<String>) -> Self {
        let mut addresses: Vec<_> = ips.iter().map(|&ip| SocketAddr::new(ip, 0)).collect();
        addresses.sort();
        Self { addresses, full_name }
    }
}

fn on_interface(ScopedIp { ip, zone }: &ScopedIp) -> Result<(Answer, Duration), Miss> {
    let index = sys::host::interface_index(zone)
        .map_err(|error| Miss { error: LookupError::Interface(zone.clone(), error), is_denial: true })?;
    let addresses = vec![SocketAddrV6::new(*ip, 0, 0, index).into()];
    Ok((Answer { addresses, full_name: None }, INTERFACE_REFRESH))
}
