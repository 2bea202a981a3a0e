//! The enums whose variants are words in logs and metrics: how a connection ended, and whether the kernel took it.

use serde::{Deserialize, Serialize};

use crate::protocol::HelloError;

/// Declares an enum from one list of variants and their words, which gives `ALL`, `as_str` and the JSON form.
/// The words are released, so a variant may be renamed and its word may not.
macro_rules! label_enum {
    ($(#[$doc:meta])* pub enum $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $word:literal,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
        pub enum $name {
            $($(#[$variant_doc])* #[serde(rename = $word)] $variant,)+
        }

        impl $name {
            /// In the order of the discriminants.
            pub const ALL: [Self; [$($word),+].len()] = [$(Self::$variant),+];

            pub fn as_str(self) -> &'static str {
                [$($word),+][self as usize]
            }
        }
    };
}
pub(crate) use label_enum;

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
            HelloError::Malformed(_) | HelloError::BadRequest(_) | HelloError::LengthRequired => {
                Self::BadHello
            }
        }
    }
}

label_enum! {
    /// Up to `Full`, the reasons are in the order of `enum state` in the BPF programs.
    pub enum OffloadResult {
        Offloaded = "offloaded",
        Unseen = "unseen",
        EarlyData = "early_data",
        Unanswered = "unanswered",
        Options = "options",
        Mss = "mss",
        Fragments = "fragments",
        Route = "route",
        Full = "full",
        Family = "family",
        Upgrade = "upgrade",
    }
}

label_enum! {
    /// Whether the kernel took a QUIC session, or why it didn't.
    pub enum QuicOffloadResult {
        Offloaded = "offloaded",
        Unseen = "unseen",
        Family = "family",
        /// The client's address has another session.
        Shared = "shared",
        Full = "full",
    }
}
