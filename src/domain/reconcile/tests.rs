use super::*;
use crate::model::Reason;
use crate::pki::{Certificate, Fingerprint};

const DAY: i64 = 86_400;
const MAPPED: Claim = Claim::Mapped { tls_enabled: true };
const ISSUE: DomainAction = DomainAction::Issue(CertificateKind::Certificate);

fn day(days: i64) -> Timestamp {
    Timestamp::from_second(1_800_000_000 + days * DAY).unwrap()
}

fn domain() -> Domain {
    Domain {
        name: "dev/api".parse().unwrap(),
        host: crate::model::parse_fqdn("api.test").unwrap(),
        strategy: Strategy::Custom,
        renew_before: None,
        mtls: false,
    }
}

/// Valid for 90 days from `from`, which also tells it from others.
fn certificate(from: i64) -> Certificate {
    let fingerprint = Fingerprint::of(&from.to_be_bytes());
    Certificate {
        public_key: fingerprint.clone(),
        fingerprint,
        not_before: day(from),
        not_after: day(from + 90),
        dns_names: vec!["api.test".into()],
        uris: Vec::new(),
    }
}

/// The store has the certificate of day 0, and on day `at` the endpoints served those of `served`.
fn observed(at: i64, served: &[i64]) -> Observed {
    let issued = Issued {
        certificate: certificate(0),
        issued_at: day(0),
        predecessors: vec![certificate(-60).fingerprint],
    };
    let result = |from: &i64| {
        let handshake = ProbeHandshake { certificate: certificate(*from), clients: ClientCheck::NeverAsks };
        ("127.0.0.1:1".parse().unwrap(), Ok(handshake))
    };
    Observed {
        certificate: CertificateState { current: Some(issued), ..CertificateState::default() },
        identity: None,
        probes: Some(Probes { at: day(at), results: served.iter().map(result).collect() }),
        changed_at: day(0),
    }
}

fn status_on(at: i64, observed: &Observed) -> Status {
    reconcile(&domain(), &MAPPED, Some(observed), day(at)).0
}

fn schedule_on(at: i64, observed: &Observed) -> Schedule {
    reconcile(&domain(), &MAPPED, Some(observed), day(at)).1
}

#[test]
fn a_domain_is_ready_when_every_probed_endpoint_serves_a_valid_certificate_of_its_own() {
    for (at, served, phase) in [
        (1, &[0, 0][..], Phase::Ready),
        (1, &[-60], Phase::Ready),
        (31, &[0, -60], Phase::Failed),
        (1, &[0, -1], Phase::Provisioning),
        (1, &[], Phase::Provisioning),
        (90, &[0], Phase::Failed),
    ] {
        let status = status_on(at, &observed(at, served));
        assert_eq!(
            (status.phase, status.domain_ready, status.cert_issued),
            (phase, phase == Phase::Ready, at < 90),
            "{served:?} on day {at}"
        );
    }
}

#[test]
fn probes_come_within_seconds_while_there_is_a_problem() {
    let requeue_at = |served| schedule_on(1, &observed(1, served)).requeue_at.unwrap();
    let pause = |served| requeue_at(served).duration_since(day(1)).as_secs();
    assert_eq!([pause(&[0]), pause(&[-60]), pause(&[-1])], [180, 8, 8]);
}

#[test]
fn renewal_starts_at_its_window_or_else_at_a_third() {
    for (window, first_day) in [(None, 60), (Some(10), 80), (Some(91), 60), (Some(89), 5)] {
        let domain =
            Domain { renew_before: window.map(|days| Duration::from_secs(days * DAY as u64)), ..domain() };
        let renews =
            |at| reconcile(&domain, &MAPPED, Some(&observed(at, &[0])), day(at)).1.actions.contains(&ISSUE);
        assert_eq!((0..90).find(|at| renews(*at)), Some(first_day), "{window:?}");
    }
}

#[test]
fn a_certificate_that_starts_at_the_end_of_time_is_not_renewed() {
    let mut observed = observed(1, &[0]);
    let certificate = &mut observed.certificate.current.as_mut().unwrap().certificate;
    certificate.not_before = Timestamp::MAX;
    certificate.not_after = Timestamp::MAX;
    assert!(!schedule_on(1, &observed).actions.contains(&ISSUE));
}

#[test]
fn a_certificate_that_is_not_yet_valid_is_not_ready_and_only_our_own_is_replaced() {
    for is_builtin in [false, true] {
        let mut observed = observed(-1, &[0]);
        observed.certificate.is_builtin = is_builtin;
        let status = status_on(-1, &observed);
        assert!(status.phase == Phase::Failed && status.message.contains("not valid before"), "{status:?}");
        assert_eq!(schedule_on(-1, &observed).actions.contains(&ISSUE), is_builtin);
    }
}

#[test]
fn the_cas_advice_only_brings_renewal_forward_and_never_to_the_moment_of_issue() {
    for (advised, first_day) in [(10, 10), (80, 60), (-5, 1)] {
        let renews = |at| {
            let mut observed = observed(at, &[0]);
            observed.certificate.advice =
                Some(RenewalAdvice { renew_at: Some(day(advised)), ask_at: day(99) });
            schedule_on(at, &observed).actions.contains(&ISSUE)
        };
        assert_eq!((0..90).find(|at| renews(*at)), Some(first_day), "{advised}");
    }
}

#[test]
fn a_failed_renewal_waits_and_the_old_certificate_stays_ready() {
    let mut observed = observed(70, &[0]);
    observed.certificate.attempts =
        Some(Attempts { failures: 1, retry_at: day(71), error: Some("rate limited".into()) });
    let status = status_on(70, &observed);
    assert!(status.phase == Phase::Ready && status.message.contains("rate limited"));
    assert_eq!(schedule_on(70, &observed).actions, []);
    observed.certificate.current = None;
    assert_eq!(status_on(70, &observed).tls_status, TlsStatus::Failed);
    assert_eq!(schedule_on(71, &observed).actions, [ISSUE]);
}

#[test]
fn nothing_is_done_without_an_issuer_a_route_or_tls() {
    let mut bare = observed(1, &[]);
    let blocker = Some(Blocker::NoIssuer("name one".into()));
    bare.certificate = CertificateState { blocker, ..CertificateState::default() };
    let waiting = Claim::Waiting { why: Reason::new("gone", "add it"), keeps_host: true };
    for (claim, observed, tls_status) in [
        (MAPPED, Some(&bare), TlsStatus::Provisioning),
        (Claim::Mapped { tls_enabled: false }, Some(&observed(70, &[0])), TlsStatus::Disabled),
        (waiting, None, TlsStatus::Disabled),
    ] {
        let (status, Schedule { actions, .. }) = reconcile(&domain(), &claim, observed, day(70));
        assert_eq!(
            (status.phase, status.tls_status, actions, status.certificate_ref),
            (Phase::Pending, tls_status, Vec::new(), None)
        );
    }
}
