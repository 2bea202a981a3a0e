//! Why an ACME order failed, and what to do about it.

use std::io;
use std::time::Duration;

use hyper::StatusCode;
use instant_acme::Error;

use super::acme_client::{AcmeAnswer, ClientError};
use crate::model::text::{Shown, with_causes};

#[derive(Debug, thiserror::Error)]
pub enum OrderError {
    #[error(transparent)]
    Client(#[from] ClientError),
    #[error("the ACME order failed: {}", Shown(&explain(cause, *answer)))]
    Failed { cause: Box<Error>, answer: Option<AcmeAnswer> },
    #[error("the CA no longer accepts the ACME account, and a new one couldn't be made: {0}")]
    NoNewAccount(Box<OrderError>),
    #[error("the CA hasn't finished the ACME order yet; the same order will be picked up")]
    Unfinished { retry_after: Option<Duration> },
    #[error("the ACME server took too long to answer; check `--acme-directory` and `HTTPS_PROXY`")]
    TimedOut,
    #[error("the CA has no such profile as `--acme-profile` names; it offers [{}]", Shown(&.0.join(", ")))]
    UnknownProfile(Vec<String>),
    #[error(transparent)]
    ReadAccount(io::Error),
    #[error("the account in {place} is damaged; restore or remove it")]
    DamagedAccount { place: String },
    #[error("can't store the account: {0}")]
    WriteAccount(io::Error),
    #[error("can't record the order: {0}")]
    Record(io::Error),
    #[error("can't publish the challenge: {0}")]
    PublishChallenge(io::Error),
}

impl OrderError {
    /// For how long the server wants no other try.
    pub fn retry_after(&self) -> Option<Duration> {
        match self {
            Self::Failed { answer, .. } => answer.filter(is_refusal)?.retry_after,
            Self::NoNewAccount(error) => error.retry_after(),
            Self::Unfinished { retry_after } => *retry_after,
            _ => None,
        }
    }

    /// Whether the CA refused a request with a problem of one of these kinds.
    pub fn is_refusal(&self, kinds: &[&str]) -> bool {
        matches!(self, Self::Failed { cause, answer: Some(answer) }
            if is_refusal(answer) && problem(cause).is_some_and(|kind| kinds.contains(&kind)))
    }

    pub fn may_be_the_account(&self) -> bool {
        self.is_refusal(&["unauthorized", "accountDoesNotExist"])
    }

    pub fn is_not_found(&self) -> bool {
        matches!(self.status(), Some(StatusCode::NOT_FOUND | StatusCode::GONE))
    }

    /// Whether the same request may well succeed later.
    pub fn is_passing(&self) -> bool {
        self.status().is_none_or(|status| status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS)
    }

    fn status(&self) -> Option<StatusCode> {
        match self {
            Self::Failed { answer, .. } => Some(answer.as_ref()?.status),
            _ => None,
        }
    }
}

fn is_refusal(answer: &AcmeAnswer) -> bool {
    !answer.status.is_success()
}

/// The last part of a problem's type, such as `badNonce`.
fn problem(error: &Error) -> Option<&str> {
    match error {
        Error::Api(problem) => problem.r#type.as_deref()?.rsplit(':').next(),
        _ => None,
    }
}

/// A problem inside a successful answer is a challenge's. One in a refusal is the request's own.
fn explain(error: &Error, answer: Option<AcmeAnswer>) -> String {
    let refusal = answer.filter(is_refusal).map(|answer| answer.status);
    let hint = match (problem(error), refusal) {
        (Some("connection" | "dns" | "unauthorized" | "incorrectResponse"), None) => {
            "; check that the host's DNS points here, and that port 80 reaches `--acme-listen`"
        }
        (Some("externalAccountRequired"), _) => {
            "; give the CA's credentials as `--acme-eab-kid` and `--acme-eab-hmac-file`"
        }
        (Some("unauthorized"), Some(_)) => {
            "; check what the CA allows this account, and any `--acme-eab-kid` and `--acme-eab-hmac-file`"
        }
        _ if matches!(error, Error::Api(_)) => "",
        (_, Some(status)) if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS => {
            return format!("the CA answered {status}");
        }
        (_, Some(status)) => return format!("the CA answered {status}; check `--acme-directory`"),
        _ => "; check `--acme-directory` and `--acme-ca`",
    };
    format!("{}{hint}", with_causes(error))
}
