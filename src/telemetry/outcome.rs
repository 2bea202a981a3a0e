//! The one cause that every connection ends with.

use serde::{Deserialize, Serialize};

use super::labels::label_enum;
use crate::protocol::HelloError;

label_enum! {
    pub enum Outcome {
        Closed = "closed",
        Reset = "reset",
        IdleTimeout = "idle_timeout",
        Drained = "drained",
        NoRoute = "no_route",
        ConnectFailed = "connect_failed",
        NoHello = "no_hello",
        NotTls = "not_tls",
        BadHello = "bad_hello",
        HelloTooLarge = "hello_too_large",
        HelloTimeout = "hello_timeout",
        BadProxyHeader = "bad_proxy_header",
        Denied = "denied",
        OverLimit = "over_limit",
        Cut = "cut",
    }
}

/// Who ended a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Party {
    Client,
    Backend,
    Gateway,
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
