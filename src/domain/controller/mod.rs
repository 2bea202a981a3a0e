//! Looks after one Domain: looks, has [`reconcile`] decide, publishes the status, and acts.

mod jobs;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinSet};

pub use self::jobs::Shared;
use self::jobs::Targets;
use super::delivery;
use super::issuer::Job;
use super::mapping::Claim;
use super::reconcile::{Action, Attempts, Holding, Pair, Probes, Seen, reconcile};
use super::status::{Condition, Phase, Status};
use crate::model::Domain;
use crate::model::text::Shown;
use crate::pki::Fingerprint;
use crate::telemetry::log::throttled;
use crate::upstream::{ProbeTarget, Workload};

/// After a failure that costs nobody else anything, such as a full disk.
const LOCAL_RETRY: std::ops::Range<Duration> = Duration::from_secs(1)..Duration::from_secs(30);
/// What stands in the way may be mended without our hearing of it.
const OBSTACLE_POLL: Duration = Duration::from_secs(5);
/// Sleeps are measured by a clock that ignores the date, so a change of date shows within this.
const LONGEST_SLEEP: Duration = Duration::from_secs(600);

/// What a keeper is told. Sending it again makes the keeper look again.
#[derive(Clone)]
pub struct Assignment {
    pub domain: Arc<Domain>,
    pub claim: Claim,
    pub workload: Option<Arc<Workload>>,
}

enum Done {
    Job(Action, Result<(), String>),
    Probes(Targets, Probes),
}

pub struct DomainController {
    shared: Arc<Shared>,
    assignment: watch::Receiver<Assignment>,
    status: watch::Sender<Status>,
    tasks: JoinSet<Done>,
    running: HashMap<Action, AbortHandle>,
    failures: HashMap<Action, Attempts>,
    /// What the probes are of, and the last round's results.
    targets: Option<Targets>,
    probes: Option<Probes>,
    /// The certificates that the store has had for this Domain, newest last.
    certificates: Vec<Fingerprint>,
    changed_at: Timestamp,
}

impl DomainController {
    pub fn new(
        shared: Arc<Shared>,
        assignment: watch::Receiver<Assignment>,
        status: watch::Sender<Status>,
    ) -> Self {
        let (tasks, running, failures) = Default::default();
        Self {
            shared,
            assignment,
            status,
            tasks,
            running,
            failures,
            targets: None,
            probes: None,
            certificates: Vec::new(),
            changed_at: Timestamp::now(),
        }
    }

    pub async fn run(mut self) {
        loop {
            let pause = self.step();
            tokio::select! {
                changed = self.assignment.changed() => if changed.is_err() { return },
                Some(done) = self.tasks.join_next() => done.into_iter().for_each(|done| self.note(done)),
                () = tokio::time::sleep(pause) => {}
            }
        }
    }

    /// Gives how long nothing needs doing.
    fn step(&mut self) -> Duration {
        let Assignment { domain, claim, workload } = self.assignment.borrow_and_update().clone();
        let mut jobs = HashMap::new();
        let workload = workload.filter(|_| matches!(claim, Claim::Mapped { .. }));
        let seen = workload.map(|workload| self.look(&domain, &workload, &mut jobs));
        if seen.is_none() {
            self.targets = None;
        }
        // Work ends with the Route, and with the right to write.
        let stopped = self.running.extract_if(|action, _| match action {
            Action::Issue(pair) | Action::Deliver(pair) => !jobs.contains_key(pair),
            Action::Probe => seen.is_none(),
        });
        stopped.for_each(|(_, task)| task.abort());

        let now = Timestamp::now();
        let decision = reconcile(&domain, &claim, seen.as_ref(), now);
        self.publish(&domain, decision.status);
        for action in decision.actions {
            if let (Some(seen), false) = (&seen, self.running.contains_key(&action)) {
                let task = self.start(action, domain.clone(), seen, &mut jobs);
                self.running.extend(task.map(|task| (action, task)));
            }
        }

        let is_stuck = seen.as_ref().is_some_and(Seen::has_broken_pair);
        let longest = if is_stuck { OBSTACLE_POLL } else { LONGEST_SLEEP };
        decision.again_at.map_or(longest, |at| at.duration_since(now).unsigned_abs().min(longest))
    }

    /// `jobs` gets the job that would replace each pair, where nothing stands in its way.
    fn look(&mut self, domain: &Domain, workload: &Workload, jobs: &mut HashMap<Pair, Job>) -> Seen {
        let mut look_at = |pair| {
            let (mut holding, job) = self.shared.observer.look(domain, pair);
            self.add_memory(domain, pair, job.is_some(), &mut holding);
            jobs.extend(job.map(|job| (pair, job)));
            holding
        };
        let certificate = look_at(Pair::Certificate);
        let identity = domain.mtls.then(|| look_at(Pair::Identity));
        self.follow(domain, workload.endpoints());
        // A mapping that went and came back has a new gate, which earlier probes never opened.
        self.probes.take_if(|_| workload.awaits_verdict());
        Seen { certificate, identity, probes: self.probes.clone(), changed_at: self.changed_at }
    }

    fn start(
        &mut self,
        action: Action,
        domain: Arc<Domain>,
        seen: &Seen,
        jobs: &mut HashMap<Pair, Job>,
    ) -> Option<AbortHandle> {
        let shared = self.shared.clone();
        Some(match action {
            Action::Probe => {
                let targets = self.targets.clone()?;
                self.tasks.spawn(async move {
                    let probes = shared.probe(&targets).await;
                    Done::Probes(targets, probes)
                })
            }
            Action::Issue(pair) => {
                let job = jobs.remove(&pair)?;
                self.tasks.spawn(async move { Done::Job(action, shared.issue(&domain, job).await) })
            }
            Action::Deliver(pair) => {
                let certificate = seen.holding(pair)?.current.as_ref()?.certificate.clone();
                self.tasks
                    .spawn(async move { Done::Job(action, shared.deliver(&domain, pair, certificate).await) })
            }
        })
    }

    /// Adds what only this process knows to what the store says.
    fn add_memory(&mut self, domain: &Domain, pair: Pair, may_write: bool, holding: &mut Holding) {
        let failed_here = self.failures.get(&Action::Issue(pair));
        holding.attempts =
            holding.attempts.iter().chain(failed_here).max_by_key(|attempts| attempts.retry_at).cloned();
        let Some(issued) = &mut holding.current else { return };
        let observer = &self.shared.observer;
        if may_write && delivery::is_due(observer, domain, &observer.slot(domain, pair), &issued.certificate)
        {
            holding.undelivered = Some(self.failures.get(&Action::Deliver(pair)).cloned());
        }
        if pair == Pair::Certificate {
            if self.certificates.last() != Some(&issued.certificate.fingerprint) {
                self.certificates.drain(..self.certificates.len().saturating_sub(1));
                self.certificates.push(issued.certificate.fingerprint.clone());
                self.changed_at = Timestamp::now();
            }
            issued.predecessors.extend(self.certificates.iter().cloned());
        }
    }

    /// New endpoints are probed at once, and what is known of the others stands meanwhile.
    fn follow(&mut self, domain: &Domain, endpoints: Vec<ProbeTarget>) {
        let targets = Targets { host: domain.host.clone(), enforced: domain.mtls, endpoints };
        if self.targets.as_ref() == Some(&targets) {
            return;
        }
        let same_question = self.targets.as_ref().is_some_and(|known| known.ask_about(domain));
        self.probes.take_if(|probes| {
            probes.results.retain(|(addr, _)| targets.endpoints.iter().any(|known| known.addr == *addr));
            !same_question || probes.results.is_empty()
        });
        (self.targets, self.changed_at) = (Some(targets), Timestamp::now());
    }

    fn note(&mut self, done: Done) {
        match done {
            Done::Job(action, result) => {
                self.running.remove(&action);
                let earlier = self.failures.remove(&action).map_or(0, |attempts| attempts.failures);
                if let Err(error) = result {
                    let pause = (LOCAL_RETRY.start * (1 << earlier.min(8))).min(LOCAL_RETRY.end);
                    self.failures.insert(
                        action,
                        Attempts {
                            failures: earlier + 1,
                            retry_at: Timestamp::now() + pause,
                            error: Some(error),
                        },
                    );
                }
            }
            Done::Probes(targets, probes) => {
                self.running.remove(&Action::Probe);
                let Assignment { domain, workload, .. } = self.assignment.borrow().clone();
                if !targets.ask_about(&domain) {
                    return;
                }
                if let Some(workload) =
                    workload.filter(|workload| !(probes.results.is_empty() && workload.is_resolving()))
                {
                    let proven = probes.results.iter().filter(|(_, result)| {
                        result.as_ref().is_ok_and(|handshake| handshake.demands_identity)
                    });
                    workload.admit(proven.map(|(addr, _)| *addr).collect());
                }
                self.probes = Some(probes);
            }
        }
    }

    fn publish(&self, domain: &Domain, mut status: Status) {
        let before = self.status.borrow().clone();
        Condition::keep_times(&mut status.conditions, &before.conditions);
        if status == before {
            return;
        }
        let (domain, phase, detail) = (&domain.name, status.phase, Shown(&status.message));
        match phase {
            _ if phase == before.phase && !before.conditions.is_empty() => {}
            Phase::Failed | Phase::Pending => {
                throttled!(warn, %domain, ?phase, %detail, "a Domain is not ready")
            }
            _ => throttled!(info, %domain, ?phase, %detail, "a Domain has changed phase"),
        }
        self.status.send_replace(status);
        self.shared.changes.send_replace(());
    }
}
