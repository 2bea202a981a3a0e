use std::iter::once;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::Transport::{Quic, Tcp};
use super::clients::{Rates, Tally};
use super::*;
use crate::model::{Guards, Ingress, Kind, ObjectId, Rate};

/// One ingress in a process with two workers.
struct TestIngress {
    settings: Ingress,
    limits: Arc<Limits>,
    open: ConnectionCount,
    process_limit: usize,
}

impl TestIngress {
    fn new(process_limit: usize, max_connections: Option<usize>, per_client: Option<usize>) -> Self {
        let mut settings = Ingress::public(ObjectId::unscoped(Kind::TlsRoute, "edge"), Vec::new());
        settings.guards =
            Guards { max_connections, max_connections_per_client: per_client, ..Guards::default() };
        Self { settings, limits: Arc::new(Limits::new(2)), open: Arc::default(), process_limit }
    }

    fn scope(&self) -> IngressScope<'_> {
        IngressScope { settings: &self.settings, limits: &self.limits }
    }

    fn process(&self) -> Process<'_> {
        Process { open: &self.open, limit: self.process_limit }
    }

    fn acquire(&self, client: Option<&str>) -> Result<Permit, Refusal> {
        self.acquire_over(Tcp, client)
    }

    fn acquire_over(&self, transport: Transport, client: Option<&str>) -> Result<Permit, Refusal> {
        let client = client.map(|ip| ip.parse().unwrap());
        Permit::acquire(self.process(), self.scope(), once(self.scope()), client, transport, Instant::now())
    }

    fn counts_nothing(&self) -> bool {
        self.open.load(Relaxed) == 0 && self.limits.open.is_empty()
    }
}

fn ticket(since: u64, slot: usize) -> Ticket {
    Ticket { since, id: since, slot }
}

#[test]
fn each_limit_refuses_until_a_permit_is_dropped() {
    for (fixture, refusal) in [
        (TestIngress::new(2, None, Some(9)), Refusal::FileLimit),
        (TestIngress::new(9, Some(2), Some(9)), Refusal::IngressLimit),
        (TestIngress::new(9, None, Some(2)), Refusal::ClientLimit),
    ] {
        let acquire = || fixture.acquire(Some("192.0.2.1"));
        let [first, second] = [(); 2].map(|()| acquire().unwrap());
        assert_eq!(acquire().err(), Some(refusal));
        drop(first);
        drop((acquire().unwrap(), second));
        assert!(fixture.counts_nothing(), "{refusal}");
    }
}

#[test]
fn sessions_take_half_of_what_tcp_leaves_of_the_process() {
    let fixture = TestIngress::new(10, None, None);
    let fill = |transport| Vec::from_iter(std::iter::from_fn(|| fixture.acquire_over(transport, None).ok()));
    for (before, sessions) in [(0, 5), (4, 3), (8, 1), (9, 0)] {
        let _open: Vec<_> = (0..before).map(|_| fixture.acquire(None).unwrap()).collect();
        let quic = fill(Quic);
        assert_eq!(fixture.acquire_over(Quic, None).err(), Some(Refusal::QuicShare));
        assert_eq!([quic.len(), fill(Tcp).len()], [sessions, 10 - before - sessions]);
    }
    assert!(fixture.counts_nothing());
}

#[test]
fn a_client_is_its_address_or_its_64() {
    let fixture = TestIngress::new(9, None, Some(1));
    let _permits = [
        "2001:db8::1",
        "2001:db8:0:1::1",
        "192.0.2.1",
        "192.0.2.2",
        "64:ff9b::192.0.2.3",
        "64:ff9b::192.0.2.4",
    ]
    .map(|ip| fixture.acquire(Some(ip)).unwrap());
    for ip in ["2001:db8::ffff", "192.0.2.1", "64:ff9b::192.0.2.1", "192.0.2.3"] {
        assert_eq!(fixture.acquire(Some(ip)).err(), Some(Refusal::ClientLimit));
    }
}

#[test]
fn a_client_behind_a_proxy_is_counted_once_it_is_named() {
    let fixture = TestIngress::new(9, None, Some(1));
    let mut permits = [(); 2].map(|()| fixture.acquire(None).unwrap());
    let verdicts = permits
        .each_mut()
        .map(|permit| permit.identify(fixture.scope(), [192, 0, 2, 1].into(), Instant::now()));
    assert_eq!(verdicts, [Ok(()), Err(Refusal::ClientLimit)]);
    drop(permits);
    assert!(fixture.counts_nothing());
}

#[test]
fn a_newcomer_takes_the_place_of_the_oldest_pending_hello_of_any_worker() {
    for fixture in [TestIngress::new(2, None, None), TestIngress::new(9, Some(2), None)] {
        let mut workers = [0, 1].map(|worker| PendingHellos::new(worker, 100));
        let evictions = |workers: &[PendingHellos; 2]| {
            workers.each_ref().map(|pending| pending.next_eviction(fixture.process(), once(fixture.scope())))
        };
        let [oldest, _younger] = [(); 2].map(|()| fixture.acquire(None).unwrap());
        workers[1].update(&fixture.limits, ticket(1, 7), None, Some(0));
        workers[0].update(&fixture.limits, ticket(2, 3), None, Some(0));
        assert_eq!(evictions(&workers), [None, None]);

        let _newcomer = fixture.acquire(None).unwrap();
        assert_eq!(evictions(&workers), [Some(Eviction::Worker(1)), Some(Eviction::Slot(7))]);
        workers[1].update(&fixture.limits, ticket(1, 7), Some(0), None);
        drop(oldest);
        assert_eq!(evictions(&workers), [None, None]);
    }
}

#[test]
fn the_oldest_hello_goes_when_their_memory_is_used_up() {
    let limits = Arc::new(Limits::new(1));
    let mut pending = PendingHellos::new(0, 100);
    pending.update(&limits, ticket(1, 7), None, Some(10));
    pending.update(&limits, ticket(2, 3), None, Some(90));
    assert_eq!(pending.next_over_memory(), None);
    pending.update(&limits, ticket(2, 3), Some(90), Some(91));
    assert_eq!(pending.next_over_memory(), Some(7));
}

#[test]
fn a_rate_allows_one_seconds_worth_at_once_and_then_its_pace() {
    let rates = Rates::new();
    let ten = Rate::per_second(10);
    let admitted = |tries, now| (0..tries).filter(|_| rates.admits("client", ten, now, Tally::Count)).count();
    assert_eq!([0, 99_999, 100_000, 600_000, 60_000_000].map(|now| admitted(50, now)), [10, 0, 1, 5, 10]);
    assert!(rates.admits("another", ten, 60_000_000, Tally::Count));
}

#[test]
fn a_rate_over_a_window_allows_its_count_at_once_and_then_its_pace() {
    let rates = Rates::new();
    let admitted = |rate: &str, now| {
        let rate = rate.parse().unwrap();
        (0..10_000).filter(|_| rates.admits("client", rate, now, Tally::Count)).count()
    };
    let times = [0, 24_999, 25_000, 1_025_000, 60_000_000];
    assert_eq!(times.map(|now| admitted("400/10s", now)), [400, 0, 1, 40, 400]);
    // Each window has a count of its own.
    assert_eq!(["1/24h", "7000/1ms", "4294967295/2ms"].map(|rate| admitted(rate, 0)), [1, 7000, 10_000]);
}

#[test]
fn a_million_clients_neither_free_one_that_is_held_back_nor_are_refused() {
    let rates = Rates::new();
    let ten = Rate::per_second(10);
    while rates.admits(0, ten, 0, Tally::Count) {}
    assert!((1..=1_000_000).all(|client| rates.admits(client, ten, 1, Tally::Count)));
    assert!(!rates.admits(0, ten, 2, Tally::Count));
}

#[test]
fn a_rules_limits_count_its_whole_route_and_a_refusal_counts_nothing() {
    let limits = Arc::<RouteLimits>::default();
    let rule = |guards: Guards| RuleScope {
        rule: 0,
        guards: Some(guards.into()),
        limits: limits.clone(),
        outer: None,
        counts_clients: true,
    };
    let acquire =
        |rule: &RuleScope, last| RoutePermit::acquire(rule, [192, 0, 2, last].into(), Tcp, Instant::now());
    let open = rule(Guards::default());
    let limited =
        rule(Guards { max_connections: Some(2), max_connections_per_client: Some(1), ..Guards::default() });

    let first = acquire(&open, 1).unwrap();
    assert_eq!(acquire(&limited, 1).err(), Some(Refusal::RuleClientLimit));
    let second = acquire(&limited, 2).unwrap();
    assert_eq!(acquire(&limited, 3).err(), Some(Refusal::RuleLimit));
    drop((first, second));
    assert!(!limits.is_in_use() && acquire(&limited, 3).is_ok());
}
