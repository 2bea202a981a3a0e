//! The order in which a connection tries endpoints, without sockets.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};
use std::task::Wake;
use std::time::{Duration, Instant};

use tokio::runtime::Runtime;

use super::backend::Background;
use super::endpoint::Endpoint;
use super::failover::MAX_ATTEMPTS;
use super::pool::{Member, Members};
use super::*;
use crate::model::{Address, Backend, Balance, Destination, Host, HostPort, Kind, ObjectId};
use crate::protocol::Hello;
use crate::telemetry::Stats;

type Backends = Arc<[WeightedBackend]>;

/// Nothing drives it, so no recheck runs.
static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| tokio::runtime::Builder::new_current_thread().build().unwrap());
const LOCALHOST: [u8; 4] = [127, 0, 0, 1];
const TIMEOUT: Duration = Duration::from_secs(5);

/// Its endpoints are told apart by their ports. With none, its name is still being looked up.
fn destination(ports: Range<u16>) -> WeightedBackend {
    destination_with(ports, |_| ())
}

/// Each two ports in a row come from one name.
fn destination_with(ports: Range<u16>, change: impl FnOnce(&mut Backend)) -> WeightedBackend {
    let mut backend =
        Backend { connect_timeout: TIMEOUT, ..Backend::new(ObjectId::unscoped(Kind::DeploymentConfig, "a")) };
    change(&mut backend);
    let stats = Stats::default().backend(&backend.label, None);
    let spec = Destination::new(Arc::new(backend), None, 1);
    let pool = Pool::new(spec, 0, &Arc::new(Background::new(RUNTIME.handle().clone())));
    let member = |port| {
        let address = Address::Ip((LOCALHOST, port).into());
        let endpoint = Arc::new(Endpoint::new(address.clone(), stats.clone(), pool.state.clone()));
        Member::new(&pool, endpoint, None, usize::from(port / 2), address)
    };
    pool.fill(Members {
        written: [HostPort { host: Host::Name("a.test".into()), port: None }].into(),
        resolving: ports.is_empty(),
        list: ports.map(member).collect(),
        ..Members::default()
    });
    WeightedBackend { pool: Arc::new(pool), weight: 1, role: crate::model::Role::Primary, taken: 0.into() }
}

fn caller() -> Caller<'static> {
    Caller { ip: LOCALHOST.into(), asked: Default::default(), http: None }
}

fn failover(backends: &Backends, allowlist: Option<&Arc<Allowlist>>, now: Instant) -> Failover {
    Failover::new(&DialTarget::Pools(backends.clone()), allowlist.cloned(), &caller(), now).unwrap()
}

fn first_try(backends: &Backends) -> (Failover, Arc<Endpoint>) {
    let mut failover = failover(backends, None, Instant::now());
    let NextDial::Try(endpoint) = failover.next(Instant::now()) else { panic!("no endpoint") };
    (failover, endpoint)
}

fn port(endpoint: &Endpoint) -> u16 {
    endpoint.addr.as_ip().unwrap().port()
}

fn refused() -> std::io::Error {
    std::io::ErrorKind::ConnectionRefused.into()
}

/// The ports that a connection tries, if all but `live` refuse at once, and how it ends.
fn dial(backends: &Backends, live: u16) -> (Vec<u16>, Result<(), DialError>) {
    let now = Instant::now();
    let mut failover = failover(backends, None, now);
    let mut tried = Vec::new();
    loop {
        match failover.next(now) {
            NextDial::Try(endpoint) => {
                tried.push(port(&endpoint));
                if port(&endpoint) == live {
                    return (tried, Ok(()));
                }
                // An error of our own leaves the endpoint as it is.
                failover.note_failure(&endpoint, &std::io::Error::from_raw_os_error(libc::EMFILE));
            }
            NextDial::Wait { .. } => panic!("there is nothing to wait for"),
            NextDial::GiveUp(error) => return (tried, Err(error)),
        }
    }
}

#[test]
fn each_endpoint_is_tried_once_up_to_a_bound() {
    let many_destinations = (1..3001).map(|port| destination(port..port + 1)).collect();
    for (backends, attempts) in [
        (Backends::from([destination(1..4), destination(4..6)]), 5),
        (Backends::from([destination(1..3001)]), MAX_ATTEMPTS),
        (many_destinations, MAX_ATTEMPTS),
    ] {
        let (tried, result) = dial(&backends, 0);
        assert_eq!((tried.len(), result), (attempts, Err(DialError::Unreachable)));
        assert_eq!(HashSet::<u16>::from_iter(tried).len(), attempts);
    }
}

#[test]
fn the_one_live_endpoint_is_found() {
    for backends in [
        Backends::from([destination(1..21)]),
        (1..21).map(|port| destination(port..port + 1)).collect(),
        Backends::from([destination(100..400), destination(400..700), destination(20..21)]),
    ] {
        for _ in 0..20 {
            assert_eq!(dial(&backends, 20).1, Ok(()));
        }
    }
}

#[test]
fn a_refusal_dials_nothing() {
    let failover = Failover::new(&DialTarget::Refuse, None, &caller(), Instant::now());
    assert_eq!(failover.err(), Some(DialError::Refused));
}

#[test]
fn a_resting_endpoint_comes_last() {
    let backends = Backends::from([destination(1..4)]);
    backends[0].pool.members.load().list[0].endpoint.note_connect_failure(&refused());
    assert_eq!(dial(&backends, 0).0[2], 1);
}

#[test]
fn waits_and_attempts_end_in_time() {
    let undecided = Arc::new(Allowlist::default());
    let start = Instant::now();
    for (ports, allowlist, after, expected) in [
        (0..0, None, TIMEOUT / 2, "wait".to_owned()),
        (0..0, None, TIMEOUT, DialError::NoEndpoint.to_string()),
        (1..2, Some(&undecided), TIMEOUT / 2, "wait".to_owned()),
        (1..2, Some(&undecided), TIMEOUT, DialError::NotEnforcing.to_string()),
        (1..2, None, TIMEOUT * 2, "try".to_owned()),
        (1..2, None, TIMEOUT * 3, DialError::NoEndpoint.to_string()),
    ] {
        let next = match failover(&[destination(ports)].into(), allowlist, start).next(start + after) {
            NextDial::Try(..) => "try".to_owned(),
            NextDial::Wait { .. } => "wait".to_owned(),
            NextDial::GiveUp(error) => error.to_string(),
        };
        assert_eq!(next, expected, "after {after:?}");
    }
}

#[derive(Default)]
struct WakeCount(AtomicUsize);

impl Wake for WakeCount {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Relaxed);
    }
}

#[test]
fn a_waiting_dial_is_woken_by_its_answer_and_by_its_probe() {
    // The answer may come between the dial's question and its wait.
    for is_early in [false, true] {
        let backends: Backends = [destination(0..0)].into();
        let allowlist = Arc::new(Allowlist::default());
        let answered = destination(1..2).pool.members.swap(Arc::default());
        let answered = Arc::into_inner(answered).unwrap();
        let address = answered.list[0].endpoint.addr.clone();
        let now = Instant::now();
        let mut failover = failover(&backends, Some(&allowlist), now);
        let events: [Box<dyn FnOnce()>; 2] =
            [Box::new(|| backends[0].pool.fill(answered)), Box::new(|| allowlist.admit(vec![address]))];
        for event in events {
            assert!(matches!(failover.next(now), NextDial::Wait { until } if until == now + TIMEOUT));
            let wakes = Arc::new(WakeCount::default());
            if is_early {
                event();
                failover.wake_with(|| wakes.clone().into());
            } else {
                failover.wake_with(|| wakes.clone().into());
                assert_eq!(wakes.0.load(Relaxed), 0);
                event();
            }
            assert_eq!(wakes.0.load(Relaxed), 1);
        }
        assert!(matches!(failover.next(now), NextDial::Try(_)));
    }
}

/// The ports that come to be raced when none answers.
fn race(backends: &Backends) -> HashSet<u16> {
    let (failover, first) = first_try(backends);
    let mut racing = vec![first];
    while let Some(racer) = failover.next_racer(&Vec::from_iter(&racing)) {
        racing.push(racer);
    }
    racing.iter().map(|racer| port(racer)).collect()
}

#[test]
fn a_race_stays_among_the_healthy_of_one_destination_and_with_source_hash_of_one_name() {
    let raced = race(&[destination(2..6), destination(12..16)].into());
    assert!([2, 12].iter().any(|&first| raced == HashSet::from_iter(first..first + 4)), "{raced:?}");

    let raced = race(&[destination_with(2..8, |backend| backend.balance = Balance::SourceHash)].into());
    assert!([2, 4, 6].iter().any(|&first| raced == HashSet::from([first, first + 1])), "{raced:?}");

    let backends = Backends::from([destination(2..5)]);
    let members = backends[0].pool.members.load();
    members.list[0].endpoint.note_connect_failure(&refused());
    assert_eq!(race(&backends), HashSet::from([3, 4]));
    for member in &members.list {
        member.endpoint.note_connect_failure(&refused());
    }
    assert_eq!(race(&backends), HashSet::from([2, 3, 4]));
}

#[test]
fn the_race_waits_three_times_the_usual_connect() {
    let pool = destination(1..2).pool;
    pool.state.note_connect(Duration::from_secs(1));
    assert_eq!(pool.state.race_delay(), Duration::from_millis(250));
    for _ in 0..100 {
        pool.state.note_connect(Duration::from_millis(400));
    }
    assert_eq!(pool.state.race_delay().as_millis().abs_diff(1200) / 10, 0);
}

#[test]
fn an_unanswered_hello_goes_to_two_others_of_its_destination_and_rests_none() {
    let turned_off = destination_with(1..9, |backend| backend.retry_hello = false);
    for (backends, reached) in [
        (Backends::from([destination(1..9), destination(11..19)]), 3),
        (Backends::from([destination(1..3), destination(11..13)]), 2),
        (Backends::from([destination(1..2), destination(11..12)]), 1),
        (Backends::from([turned_off]), 1),
    ] {
        let (mut failover, mut endpoint) = first_try(&backends);
        let mut ports = HashSet::new();
        loop {
            ports.insert(port(&endpoint));
            failover.note_unanswered(&endpoint, &Hello::default(), true);
            assert!(!endpoint.is_resting());
            if !failover.retry_hello(Instant::now()) {
                break;
            }
            let NextDial::Try(next) = failover.next(Instant::now()) else { panic!("none") };
            endpoint = next;
        }
        assert_eq!(ports.len(), reached);
        assert_eq!(HashSet::<u16>::from_iter(ports.iter().map(|port| port / 10)).len(), 1);
    }
}

#[test]
fn a_rest_ends_with_a_connect_unless_it_began_with_an_unanswered_hello() {
    let backends = Backends::from([destination(1..3)]);
    let (mut failover, endpoint) = first_try(&backends);
    failover.note_failure(&endpoint, &refused());
    assert!(endpoint.is_resting() && endpoint.failure().is_some());
    endpoint.note_connected();
    assert!(!endpoint.is_resting() && endpoint.failure().is_none());

    failover.note_unanswered(&endpoint, &Hello::default(), true);
    endpoint.note_own_hello_failure("closed");
    endpoint.note_connected();
    assert!(endpoint.is_resting());
    endpoint.note_answered();
    // Our own hello's failure comes too late to count.
    endpoint.note_own_hello_failure("closed");
    assert!(!endpoint.is_resting());
}
