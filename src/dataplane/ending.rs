//! How a connection ends: with one outcome, by one party.

use std::ops::ControlFlow;

use crate::admission::Refusal;
use crate::protocol::HelloError;
use crate::telemetry::{Outcome, Party};
use crate::upstream::DialError;

#[derive(Clone, Copy, Debug)]
pub struct Ending {
    pub outcome: Outcome,
    pub by: Party,
    /// Why the gateway refused the connection, if it did.
    pub reason: Option<&'static str>,
}

impl Ending {
    pub fn refused(outcome: Outcome, reason: &'static str) -> Self {
        Self { outcome, by: Party::Gateway, reason: Some(reason) }
    }

    pub fn by(self, by: Party) -> Self {
        Self { by, ..self }
    }
}

impl From<Outcome> for Ending {
    fn from(outcome: Outcome) -> Self {
        Self { outcome, by: Party::Gateway, reason: None }
    }
}

impl From<HelloError> for Ending {
    fn from(error: HelloError) -> Self {
        Self::refused(error.into(), error.reason())
    }
}

impl From<DialError> for Ending {
    fn from(error: DialError) -> Self {
        let outcome = match error {
            DialError::Refused | DialError::NotEnforcing => Outcome::Denied,
            DialError::NoEndpoint | DialError::Drained | DialError::Unreachable => Outcome::ConnectFailed,
        };
        Self::refused(outcome, error.reason())
    }
}

impl From<Refusal> for Ending {
    fn from(refusal: Refusal) -> Self {
        Self::refused(refusal.outcome(), refusal.reason())
    }
}

/// Lets a failure end the connection.
pub fn or_end<T>(result: Result<T, impl Into<Ending>>) -> ControlFlow<Ending, T> {
    match result {
        Ok(value) => ControlFlow::Continue(value),
        Err(error) => ControlFlow::Break(error.into()),
    }
}
