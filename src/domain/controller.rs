//! One Domain's control loop: observe, [`reconcile`], publish the status, and start the actions.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::{SignedDuration, Timestamp};
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinSet};

use super::issuer::{IssueJob, Issuer};
use super::jobs::{DomainContext, ProbeRound};
use super::reconcile::{
    Attempts, CertificateKind, CertificateState, DomainAction, Observed, Probes, RenewalAdvice, reconcile,
};
use super::status::{Phase, Status, StatusCondition};
use crate::model::{Claim, Domain, Shown};
use crate::pki::Fingerprint;
use crate::telemetry::log::throttled;
use crate::upstream::{ProbeTarget, Workload};

/// The pause after a failure that costs nobody else anything, such as a full disk.
const LOCAL_RETRY: std::ops::Range<Duration> = Duration::from_secs(1)..Duration::from_secs(30);
/// A broken file may be fixed without any event that says so.
const BLOCKED_POLL: Duration = Duration::from_secs(5);
/// Sleeps are measured by a clock that ignores the date, so a change of date shows within this.
const LONGEST_SLEEP: Duration = Duration::from_secs(600);
/// A smaller change of date is left to add up, since the two clocks aren't read at one moment.
const SMALLEST_JUMP: SignedDuration = SignedDuration::from_secs(1);

/// A controller's input. Sending it again makes the controller reconcile.
#[derive(Clone)]
pub struct Assignment {
    pub domain: Arc<Domain>,
    pub claim: Claim,
    pub workload: Option<Arc<Workload>>,
}

enum JobOutcome {
    /// An issuance or a delivery, and why it failed if it did.
    Job(DomainAction, Option<String>),
    Probes(ProbeRound, Probes),
    Advice(Fingerprint, RenewalAdvice),
}

pub struct DomainController {
    context: Arc<DomainContext>,
    assignment: watch::Receiver<Assignment>,
    status: watch::Sender<Status>,
    tasks: JoinSet<JobOutcome>,
    running: HashMap<DomainAction, AbortHandle>,
    failures: HashMap<DomainAction, Attempts>,
    /// What is probed, and the last round's results.
    targets: Option<ProbeRound>,
    probes: Option<Probes>,
    /// The certificates that the store has had for this Domain, newest last.
    certificates: Vec<Fingerprint>,
    changed_at: Timestamp,
    /// What the ACME server last said, and of which certificate.
    advice: Option<(Fingerprint, RenewalAdvice)>,
    /// The end of the stored back-off: as it is stored, and by the date as it is now.
    back_off: Option<(Timestamp, Timestamp)>,
    clock: Clock,
}

impl DomainController {
    pub fn new(
        context: Arc<DomainContext>,
        assignment: watch::Receiver<Assignment>,
        status: watch::Sender<Status>,
    ) -> Self {
        Self {
            context,
            assignment,
            status,
            tasks: JoinSet::new(),
            running: HashMap::new(),
            failures: HashMap::new(),
            targets: None,
            probes: None,
            certificates: Vec::new(),
            changed_at: Timestamp::now(),
            advice: None,
            back_off: None,
            clock: Clock::new(),
        }
    }

    pub async fn run(mut self) {
        loop {
            let pause = self.step();
            tokio::select! {
                changed = self.assignment.changed() => if changed.is_err() { return },
                Some(joined) = self.tasks.join_next() => {
                    // An aborted task has no result.
                    if let Ok(done) = joined {
                        self.finish(done);
                    }
                }
                () = tokio::time::sleep(pause) => {}
            }
        }
    }

    /// Reconciles once, and gives the time until the next pass is due.
    fn step(&mut self) -> Duration {
        self.follow_clock();
        let Assignment { domain, claim, workload } = self.assignment.borrow_and_update().clone();
        let mut jobs = HashMap::new();
        let workload = workload.filter(|_| matches!(claim, Claim::Mapped { .. }));
        let observed = workload.map(|workload| self.observe(&domain, &workload, &mut jobs));
        if observed.is_none() {
            self.targets = None;
        }
        // Jobs are aborted when the Route goes, or when this process may no longer write.
        let stopped = self.running.extract_if(|action, _| match action {
            DomainAction::Issue(kind) | DomainAction::Deliver(kind) => !jobs.contains_key(kind),
            DomainAction::AskRenewal => !jobs.contains_key(&CertificateKind::Certificate),
            DomainAction::Probe => observed.is_none(),
        });
        for (_, task) in stopped {
            task.abort();
        }

        let now = Timestamp::now();
        let (status, schedule) = reconcile(&domain, &claim, observed.as_ref(), now);
        self.publish(&domain, status);
        for action in schedule.actions {
            if let (Some(observed), false) = (&observed, self.running.contains_key(&action)) {
                let task = self.start(action, domain.clone(), observed, &mut jobs);
                self.running.extend(task.map(|task| (action, task)));
            }
        }

        let is_stuck = observed.as_ref().is_some_and(Observed::has_broken_certificate);
        let longest = if is_stuck { BLOCKED_POLL } else { LONGEST_SLEEP };
        schedule.requeue_at.map_or(longest, |at| at.duration_since(now).unsigned_abs().min(longest))
    }

    /// Moves every timer with a date that has been set, so that each still waits as long as it was to.
    fn follow_clock(&mut self) {
        let Some(jump) = self.clock.jump() else { return };
        let timers = (self.failures.values_mut().map(|attempts| &mut attempts.retry_at))
            .chain(self.probes.as_mut().map(|probes| &mut probes.at))
            .chain(self.advice.as_mut().map(|(_, advice)| &mut advice.ask_at))
            .chain(self.back_off.as_mut().map(|(_, end)| end))
            .chain([&mut self.changed_at]);
        for timer in timers {
            *timer = timer.checked_add(jump).unwrap_or(*timer);
        }
    }

    /// `jobs` gets the job that would replace each certificate, unless that is blocked.
    fn observe(
        &mut self,
        domain: &Domain,
        workload: &Workload,
        jobs: &mut HashMap<CertificateKind, IssueJob>,
    ) -> Observed {
        let mut observe = |kind| {
            let (mut state, job) = self.context.observer.observe(domain, kind);
            self.add_local_state(domain, kind, job.as_ref(), &mut state);
            jobs.extend(job.map(|job| (kind, job)));
            state
        };
        let certificate = observe(CertificateKind::Certificate);
        let identity = domain.mtls.then(|| observe(CertificateKind::Identity));
        self.update_targets(domain, workload.endpoints());
        // A mapping that went and came back has a new allowlist, which earlier probes never filled.
        if workload.awaits_verdict() {
            self.probes = None;
        }
        Observed { certificate, identity, probes: self.probes.clone(), changed_at: self.changed_at }
    }

    fn start(
        &mut self,
        action: DomainAction,
        domain: Arc<Domain>,
        observed: &Observed,
        jobs: &mut HashMap<CertificateKind, IssueJob>,
    ) -> Option<AbortHandle> {
        let context = self.context.clone();
        Some(match action {
            DomainAction::Probe => {
                let targets = self.targets.clone()?;
                self.tasks.spawn(async move {
                    let probes = context.probe(&targets).await;
                    JobOutcome::Probes(targets, probes)
                })
            }
            DomainAction::Issue(kind) => {
                let job = jobs.remove(&kind)?;
                self.tasks.spawn(async move {
                    let result = context.issue(&domain, job).await;
                    JobOutcome::Job(action, result.err().map(|error| error.to_string()))
                })
            }
            DomainAction::AskRenewal => {
                let job = jobs.get(&CertificateKind::Certificate)?;
                let Issuer::Acme(acme, _) = job.issuer.clone() else { return None };
                let id = job.replaces.clone()?;
                let about = job.predecessors.first()?.clone();
                self.tasks.spawn(async move { JobOutcome::Advice(about, acme.renewal_advice(&id).await) })
            }
            DomainAction::Deliver(kind) => {
                let certificate = observed.state(kind)?.current.as_ref()?.certificate.clone();
                self.tasks.spawn(async move {
                    let result = context.deliver(&domain, kind, certificate).await;
                    JobOutcome::Job(action, result.err().map(|error| error.to_string()))
                })
            }
        })
    }

    /// Adds what only this process knows to what the store says.
    fn add_local_state(
        &mut self,
        domain: &Domain,
        kind: CertificateKind,
        job: Option<&IssueJob>,
        state: &mut CertificateState,
    ) {
        if let Some(Attempts { retry_at, .. }) = &mut state.attempts {
            // A try that is dated in the future was made before the date went back.
            let ahead = state.tried_at.map(|at| at.duration_since(Timestamp::now()));
            let end =
                ahead.filter(|ahead| ahead.is_positive()).and_then(|ahead| retry_at.checked_sub(ahead).ok());
            self.back_off.take_if(|(stored, _)| *stored != *retry_at);
            *retry_at = self.back_off.get_or_insert((*retry_at, end.unwrap_or(*retry_at))).1;
        }
        let failed_here = self.failures.get(&DomainAction::Issue(kind));
        state.attempts =
            state.attempts.iter().chain(failed_here).max_by_key(|attempts| attempts.retry_at).cloned();
        let Some(issued) = &mut state.current else { return };
        if job.is_some_and(|job| job.replaces.is_some()) {
            let known = self.advice.as_ref().filter(|(about, _)| *about == issued.certificate.fingerprint);
            let unasked = RenewalAdvice { renew_at: None, ask_at: Timestamp::MIN };
            state.advice = Some(known.map_or(unasked, |(_, advice)| *advice));
        }
        let slot = self.context.observer.slot(domain, kind);
        if job.is_some() && self.context.awaits_delivery(domain, &slot, &issued.certificate) {
            state.undelivered = Some(self.failures.get(&DomainAction::Deliver(kind)).cloned());
        }
        if kind == CertificateKind::Certificate {
            if self.certificates.last() != Some(&issued.certificate.fingerprint) {
                self.certificates.drain(..self.certificates.len().saturating_sub(1));
                self.certificates.push(issued.certificate.fingerprint.clone());
                self.changed_at = Timestamp::now();
            }
            issued.predecessors.extend(self.certificates.iter().cloned());
        }
    }

    /// New endpoints are probed at once, and what is known of the others stands meanwhile.
    fn update_targets(&mut self, domain: &Domain, endpoints: Vec<ProbeTarget>) {
        let targets = ProbeRound { host: domain.host.clone(), enforced: domain.mtls, endpoints };
        if self.targets.as_ref() == Some(&targets) {
            return;
        }
        let same_settings = self.targets.as_ref().is_some_and(|known| known.are_for(domain));
        if let Some(probes) = &mut self.probes {
            probes.results.retain(|(addr, _)| targets.endpoints.iter().any(|known| known.addr == *addr));
            if !same_settings || probes.results.is_empty() {
                self.probes = None;
            }
        }
        self.targets = Some(targets);
        self.changed_at = Timestamp::now();
    }

    fn finish(&mut self, done: JobOutcome) {
        self.follow_clock();
        match done {
            JobOutcome::Advice(about, mut advice) => {
                self.running.remove(&DomainAction::AskRenewal);
                // A question that failed leaves the last answer standing.
                let earlier = self.advice.take().filter(|(known, _)| *known == about);
                advice.renew_at = advice.renew_at.or(earlier.and_then(|(_, earlier)| earlier.renew_at));
                self.advice = Some((about, advice));
            }
            JobOutcome::Job(action, error) => {
                self.running.remove(&action);
                let earlier = self.failures.remove(&action).map_or(0, |attempts| attempts.failures);
                if error.is_some() {
                    let pause = (LOCAL_RETRY.start * (1 << earlier.min(8))).min(LOCAL_RETRY.end);
                    let retry_at = Timestamp::now() + pause;
                    self.failures.insert(action, Attempts { failures: earlier + 1, retry_at, error });
                }
            }
            JobOutcome::Probes(targets, mut probes) => {
                // The date may have gone back while the probes ran.
                probes.at = probes.at.min(Timestamp::now());
                self.running.remove(&DomainAction::Probe);
                let Assignment { domain, workload, .. } = self.assignment.borrow().clone();
                if !targets.are_for(&domain) {
                    return;
                }
                if let Some(workload) =
                    workload.filter(|workload| !(probes.results.is_empty() && workload.is_resolving()))
                {
                    let proven = probes.results.iter().filter(|(_, result)| {
                        result.as_ref().is_ok_and(|handshake| handshake.demands_identity())
                    });
                    workload.admit(proven.map(|(addr, _)| addr.clone()).collect());
                }
                self.probes = Some(probes);
            }
        }
    }

    fn publish(&self, domain: &Domain, mut status: Status) {
        let before = self.status.borrow().clone();
        StatusCondition::keep_times(&mut status.conditions, &before.conditions);
        if status == before {
            return;
        }
        let domain = &domain.name;
        let phase = status.phase;
        let detail = Shown(&status.message);
        match phase {
            _ if phase == before.phase && !before.conditions.is_empty() => {}
            Phase::Failed | Phase::Pending => {
                throttled!(warn, %domain, ?phase, %detail, "a Domain is not ready")
            }
            _ => throttled!(info, %domain, ?phase, %detail, "a Domain has changed phase"),
        }
        self.status.send_replace(status);
        self.context.changes.send_replace(());
    }
}

/// Notices when the date is set, so that timers which are kept as dates can move with it.
struct Clock {
    date: Timestamp,
    instant: Instant,
}

impl Clock {
    fn new() -> Self {
        Self { date: Timestamp::now(), instant: Instant::now() }
    }

    /// How far the date has moved, beyond the time that has passed, since the last jump.
    fn jump(&mut self) -> Option<SignedDuration> {
        let now = Self::new();
        let passed = SignedDuration::try_from(now.instant - self.instant).ok()?;
        let jump = now.date.duration_since(self.date) - passed;
        if jump.abs() < SMALLEST_JUMP {
            return None;
        }
        *self = now;
        Some(jump)
    }
}
