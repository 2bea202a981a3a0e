//! Looks endpoints' names up, and says when to look again.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use hickory_resolver::config::{LookupIpStrategy, NameServerConfig, ResolveHosts, ResolverConfig};
use hickory_resolver::net::NetError;
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::proto::op::Query;
use hickory_resolver::proto::rr::{Name, RecordType};
use hickory_resolver::{Hosts, TokioResolver, system_conf};
use tokio::sync::Semaphore;

use crate::sys::task::locked;
use crate::telemetry::log::throttled;

/// A TTL is followed within these bounds.
const REFRESH: std::ops::Range<Duration> = Duration::from_secs(1)..Duration::from_secs(30);
/// How soon a failed lookup is tried again, at the most.
const LONGEST_RETRY: Duration = Duration::from_secs(5);
/// A name that is said not to exist keeps its addresses this long, in case that is a glitch. After
/// that they go, since they may come to be somebody else's.
const DENIAL_HOLD: Duration = Duration::from_secs(30);
/// The hosts file has no TTL.
const HOSTS_REFRESH: Duration = Duration::from_secs(5);
const QUERY_TIMEOUT: Duration = Duration::from_secs(2);
/// Each lookup holds two sockets.
const LOOKUPS_AT_ONCE: usize = 32;

pub struct Dns {
    /// Replace the system's, if there are any.
    nameservers: Vec<SocketAddr>,
    /// Made for the first name, so that a configuration of plain addresses pays nothing.
    resolver: OnceLock<Result<TokioResolver, NetError>>,
    hosts: Mutex<Option<(Instant, Arc<Hosts>)>>,
    slots: Semaphore,
}

impl Dns {
    pub fn new(nameservers: Vec<SocketAddr>) -> Self {
        Self {
            nameservers,
            resolver: OnceLock::new(),
            hosts: Mutex::default(),
            slots: Semaphore::new(LOOKUPS_AT_ONCE),
        }
    }

    /// Reports the first result, and then each change. While lookups fail, the last answer stands.
    pub async fn follow(&self, name: &str, mut report: impl FnMut(Vec<IpAddr>)) {
        let mut known: Option<Vec<IpAddr>> = None;
        let (mut denied_since, mut retry) = (None, REFRESH.start);
        loop {
            let (mut addresses, pause) = match self.lookup(name, known.as_deref().unwrap_or_default()).await {
                Ok((addresses, ttl)) => {
                    (denied_since, retry) = (None, REFRESH.start);
                    (addresses, ttl.clamp(REFRESH.start, REFRESH.end))
                }
                Err(error) => {
                    let denied = error.is_no_records_found();
                    let cause = if denied { "no such name".to_owned() } else { error.to_string() };
                    throttled!(warn, %name, error = %cause, "can't resolve an endpoint");
                    denied_since = denied.then(|| denied_since.unwrap_or_else(Instant::now));
                    let gone = denied_since.is_some_and(|since| since.elapsed() >= DENIAL_HOLD);
                    let pause = retry;
                    retry = LONGEST_RETRY.min(retry * 2);
                    (known.clone().filter(|_| !gone).unwrap_or_default(), pause)
                }
            };
            addresses.sort();
            if known.as_ref() != Some(&addresses) {
                report(known.insert(addresses).clone());
            }
            tokio::time::sleep(pause).await;
        }
    }

    async fn lookup(&self, name: &str, known: &[IpAddr]) -> Result<(Vec<IpAddr>, Duration), NetError> {
        // The resolver would still ask the network for the family that the hosts file lacks.
        let (parsed, hosts) = (Name::from_ascii(name)?, self.hosts());
        let listed = [RecordType::A, RecordType::AAAA]
            .map(|family| hosts.lookup_static_host(&Query::query(parsed.clone(), family)));
        let listed: Vec<_> = listed
            .iter()
            .flatten()
            .flat_map(|lookup| lookup.answers())
            .filter_map(|record| record.data.ip_addr())
            .collect();
        if !listed.is_empty() {
            return Ok((listed, HOSTS_REFRESH));
        }
        let resolver = self.resolver.get_or_init(|| self.build()).as_ref().map_err(NetError::clone)?;
        let _slot = self.slots.acquire().await;
        let answer = resolver.lookup_ip(parsed).await?;
        let mut addresses: Vec<IpAddr> = answer.iter().collect();
        // The lookup succeeds if either family does. One that is missing may have failed, and not be gone.
        for (family, is_ipv4) in [(RecordType::A, true), (RecordType::AAAA, false)] {
            let of_family = |ip: &IpAddr| ip.is_ipv4() == is_ipv4;
            if known.iter().any(of_family) && !addresses.iter().any(of_family) {
                let again = resolver.lookup(answer.query().name().clone(), family).await;
                addresses.extend(
                    known.iter().copied().filter(|ip| {
                        of_family(ip) && !again.as_ref().is_err_and(NetError::is_no_records_found)
                    }),
                );
            }
        }
        Ok((addresses, answer.valid_until().saturating_duration_since(Instant::now())))
    }

    fn hosts(&self) -> Arc<Hosts> {
        let mut cached = locked(&self.hosts);
        cached.take_if(|(read_at, _)| read_at.elapsed() >= REFRESH.start);
        cached
            .get_or_insert_with(|| (Instant::now(), Arc::new(Hosts::from_system().unwrap_or_default())))
            .1
            .clone()
    }

    fn build(&self) -> Result<TokioResolver, NetError> {
        // Without a resolv.conf, the C library asks this machine too.
        let local = || {
            (
                ResolverConfig::from_name_servers(vec![NameServerConfig::udp_and_tcp(
                    Ipv4Addr::LOCALHOST.into(),
                )]),
                Default::default(),
            )
        };
        let (mut config, mut options) = system_conf::read_system_conf().unwrap_or_else(|_| local());
        if !self.nameservers.is_empty() {
            let server = |addr: &SocketAddr| {
                let mut server = NameServerConfig::udp_and_tcp(addr.ip());
                server.connections.iter_mut().for_each(|connection| connection.port = addr.port());
                server
            };
            config.name_servers = self.nameservers.iter().map(server).collect();
        }
        options.ip_strategy = LookupIpStrategy::Ipv4AndIpv6;
        options.use_hosts_file = ResolveHosts::Never;
        options.timeout = options.timeout.min(QUERY_TIMEOUT);
        // `follow` is the cache.
        options.cache_size = 0;
        TokioResolver::builder_with_config(config, TokioRuntimeProvider::default())
            .with_options(options)
            .build()
    }
}
