//! Looks a declared endpoint's host up again and again, and decides which addresses it has in between.

use std::net::SocketAddrV6;
use std::ops::Range;
use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::error::LookupError;
use super::resolver::{DnsAnswer, Resolver};
use super::search::LookupFailure;
use crate::model::ObjectId;
use crate::model::address::{Host, ScopedIp};
use crate::sys;
use crate::telemetry::log::throttled;
use crate::upstream::budget::{Budget, BudgetTicket};

/// A TTL is followed within these bounds.
const REFRESH: Range<Duration> = Duration::from_secs(1)..Duration::from_secs(30);
/// The pause after a failed lookup doubles up to this.
const LONGEST_RETRY: Duration = Duration::from_secs(5);
/// A name that is said not to exist keeps its addresses this long, in case that is a glitch. After
/// that they go, since they may come to be somebody else's.
const DENIAL_HOLD: Duration = Duration::from_secs(30);
/// An interface that is made again has a new index.
const INTERFACE_REFRESH: Duration = Duration::from_secs(5);

pub enum NameUpdate {
    /// The first result, or a change.
    Answer(DnsAnswer),
    /// Why a lookup failed. It is reported before the change that it leads to.
    Failed(String),
}

/// Starts from `answer`, and keeps the last one while lookups fail. Lookups use `owner`'s share of `budget`.
pub async fn follow(
    resolver: &Resolver,
    host: &Host,
    mut answer: DnsAnswer,
    budget: &Budget,
    mut owner: watch::Receiver<ObjectId>,
    report: impl Fn(NameUpdate),
) {
    let mut files = resolver.files.clone();
    let mut reported = None;
    let mut denied_since = None;
    let mut retry = REFRESH.start;
    loop {
        files.mark_unchanged();
        let outcome = match host {
            Host::Name(name) => resolver.lookup(name, &answer, BudgetTicket::new(budget, &mut owner)).await,
            Host::Scoped(scoped) => on_interface(scoped),
            _ => return,
        };
        let pause = match outcome {
            Ok((fresh, ttl)) => {
                answer = fresh;
                denied_since = None;
                retry = REFRESH.start;
                ttl.clamp(REFRESH.start, REFRESH.end)
            }
            Err(LookupFailure { error, is_denial }) => {
                throttled!(warn, name = %host, %error, "can't resolve an endpoint");
                report(NameUpdate::Failed(error.to_string()));
                // An address that has left the hosts file is gone, even if DNS can't be reached.
                let is_gone = is_denial || answer.full_name.is_none();
                denied_since = is_gone.then(|| denied_since.unwrap_or_else(Instant::now));
                if denied_since.is_some_and(|since| since.elapsed() >= DENIAL_HOLD) {
                    answer = DnsAnswer::default();
                }
                let pause = retry;
                retry = LONGEST_RETRY.min(retry * 2);
                pause
            }
        };
        if reported.as_ref() != Some(&answer) {
            report(NameUpdate::Answer(reported.insert(answer.clone()).clone()));
        }
        tokio::select! {
            () = tokio::time::sleep(pause) => {}
            Ok(()) = files.changed() => {}
        }
    }
}

fn on_interface(ScopedIp { ip, zone }: &ScopedIp) -> Result<(DnsAnswer, Duration), LookupFailure> {
    let absent =
        |error| LookupFailure { error: LookupError::Interface(zone.clone(), error), is_denial: true };
    let address = SocketAddrV6::new(*ip, 0, 0, sys::interface_index(zone).map_err(absent)?);
    Ok((DnsAnswer { addresses: vec![address.into()], full_name: None }, INTERFACE_REFRESH))
}
