//! The one cause that every connection ends with.

use serde::{Deserialize, Serialize};

use crate::protocol::HelloError;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Closed,
    Reset,
    IdleTimeout,
    Drained,
    NoRoute,
    ConnectFailed,
    NoHello,
    NotTls,
    BadHello,
    HelloTooLarge,
    HelloTimeout,
    BadProxyHeader,
    Denied,
    OverLimit,
    Cut,
}

/// Who ended a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Party {
    Client,
    Backend,
    Gateway,
}

impl Outcome {
    pub const ALL: [Self; 15] = [
        Self::Closed,
        Self::Reset,
        Self::IdleTimeout,
        Self::Drained,
        Self::NoRoute,
        Self::ConnectFailed,
        Self::NoHello,
        Self::NotTls,
        Self::BadHello,
        Self::HelloTooLarge,
        Self::HelloTimeout,
        Self::BadProxyHeader,
        Self::Denied,
        Self::OverLimit,
        Self::Cut,
    ];

    /// The word in logs and metrics.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Closed => "closed",
            Self::Reset => "reset",
            Self::IdleTimeout => "idle_timeout",
            Self::Drained => "drained",
            Self::NoRoute => "no_route",
            Self::ConnectFailed => "connect_failed",
            Self::NoHello => "no_hello",
            Self::NotTls => "not_tls",
            Self::BadHello => "bad_hello",
            Self::HelloTooLarge => "hello_too_large",
            Self::HelloTimeout => "hello_timeout",
            Self::BadProxyHeader => "bad_proxy_header",
            Self::Denied => "denied",
            Self::OverLimit => "over_limit",
            Self::Cut => "cut",
        }
    }
}

impl From<HelloError> for Outcome {
    fn from(error: HelloError) -> Self {
        match error {
            HelloError::NotTls | HelloError::PlainPostgres => Self::NotTls,
            HelloError::BadProxyHeader(_) => Self::BadProxyHeader,
            HelloError::TooLarge | HelloError::HeadTooLarge => Self::HelloTooLarge,
            HelloError::Malformed(_) | HelloError::BadRequest(_) => Self::BadHello,
        }
    }
}
