//! Tells a kind that the cluster lacks from one that can't be listed just now.

use kube::runtime::watcher;

/// How many refusals in a row make an optional kind absent. A server that has just started takes a moment to show its CRDs.
const ABSENT_AFTER: u8 = 3;

/// Whether a list was answered as it is when the kind's CRD, or the right to read it, is missing.
pub fn is_refusal(error: &watcher::Error) -> bool {
    matches!(error, watcher::Error::InitialListFailed(kube::Error::Api(status)) if matches!(status.code, 403 | 404))
}

/// Whether the cluster has a kind for us. Only `Absent` lets a kind count as empty without a list.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KindPresence {
    Unknown { refusals: u8 },
    Absent,
    Present,
}

/// What came of asking for a kind's objects.
#[derive(Clone, Copy, Debug)]
pub enum ListOutcome {
    /// A list, or a part of one.
    Listed,
    /// A 403 or a 404 for an optional kind, from a working server that has no CRD for it.
    Refused,
    /// A 403 or a 404 for a kind whose CRD the server has. The kind may have objects.
    Denied,
    /// Any other error. A server that is starting refuses everything for a moment.
    Failed,
}

impl KindPresence {
    pub const UNKNOWN: Self = Self::Unknown { refusals: 0 };

    pub fn after(self, answer: ListOutcome) -> Self {
        match (self, answer) {
            (_, ListOutcome::Listed) | (Self::Present, _) => Self::Present,
            (_, ListOutcome::Denied) => Self::UNKNOWN,
            (Self::Absent, _) => Self::Absent,
            (Self::Unknown { .. }, ListOutcome::Failed) => Self::UNKNOWN,
            (Self::Unknown { refusals }, ListOutcome::Refused) if refusals + 1 < ABSENT_AFTER => {
                Self::Unknown { refusals: refusals + 1 }
            }
            (Self::Unknown { .. }, ListOutcome::Refused) => Self::Absent,
        }
    }
}

#[cfg(test)]
mod tests {
    use kube::core::Status;

    use super::KindPresence::{Absent, Present, Unknown};
    use super::ListOutcome::{Denied, Failed, Listed, Refused};
    use super::*;

    #[test]
    fn only_refusals_in_a_row_make_a_kind_absent() {
        let cases: &[(&[ListOutcome], KindPresence)] = &[
            (&[Refused, Refused], Unknown { refusals: 2 }),
            (&[Refused, Refused, Refused], Absent),
            (&[Failed, Failed, Refused], Unknown { refusals: 1 }),
            (&[Failed; 10], Unknown { refusals: 0 }),
            (&[Refused, Refused, Failed, Refused, Refused], Unknown { refusals: 2 }),
            (&[Refused, Failed, Refused, Refused, Refused], Absent),
            (&[Refused, Refused, Refused, Failed], Absent),
            (&[Refused, Refused, Refused, Listed], Present),
            (&[Denied; 10], Unknown { refusals: 0 }),
            (&[Refused, Refused, Refused, Denied], Unknown { refusals: 0 }),
            (&[Listed, Denied], Present),
            (&[Refused, Refused, Listed, Refused], Present),
            (&[Listed, Refused, Refused, Refused, Failed], Present),
        ];
        for (answers, expected) in cases {
            assert_eq!(
                answers.iter().copied().fold(KindPresence::UNKNOWN, KindPresence::after),
                *expected,
                "{answers:?}"
            );
        }
    }

    #[test]
    fn only_a_list_answered_403_or_404_is_a_refusal() {
        let answer = |code| kube::Error::Api(Status::failure("", "").with_code(code).boxed());
        for (code, expected) in
            [(401, false), (403, true), (404, true), (410, false), (429, false), (500, false)]
        {
            assert_eq!(is_refusal(&watcher::Error::InitialListFailed(answer(code))), expected, "{code}");
            assert!(!is_refusal(&watcher::Error::WatchStartFailed(answer(code))), "{code}");
        }
    }
}
