//! What to do now, and when to reconcile again.

use jiff::Timestamp;

use super::observed::CertificateKind;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DomainAction {
    Issue(CertificateKind),
    Deliver(CertificateKind),
    /// Asks the ACME server when to renew.
    AskRenewal,
    Probe,
}

pub(super) struct Schedule {
    pub now: Timestamp,
    pub actions: Vec<DomainAction>,
    pub requeue_at: Option<Timestamp>,
}

impl Schedule {
    /// Takes the action if its time has come, and otherwise comes back then.
    pub fn at(&mut self, time: Timestamp, action: Option<DomainAction>) {
        if time <= self.now {
            self.actions.extend(action);
        } else {
            self.requeue_at = Some(self.requeue_at.map_or(time, |again| again.min(time)));
        }
    }
}
