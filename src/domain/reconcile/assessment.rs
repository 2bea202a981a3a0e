//! The result of one check of a Domain.

use crate::domain::status::Phase;

/// The phase that a check leaves the Domain in, with the reason and the message for its condition.
#[derive(Clone)]
pub(super) struct Assessment {
    pub phase: Phase,
    pub reason: &'static str,
    pub message: String,
}

impl Assessment {
    pub fn new(phase: Phase, reason: &'static str, message: impl ToString) -> Self {
        Self { phase, reason, message: message.to_string() }
    }
}
