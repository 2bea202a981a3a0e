//! Why a connection is not let in, or loses its place.

use crate::telemetry::Outcome;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", self.reason())]
pub enum Refusal {
    NotAllowed,
    NoLongerAllowed,
    ClientLimit,
    IngressLimit,
    FileLimit,
    Evicted,
    HelloMemory,
}

impl Refusal {
    pub fn outcome(self) -> Outcome {
        match self {
            Self::NotAllowed | Self::NoLongerAllowed => Outcome::Denied,
            Self::ClientLimit | Self::IngressLimit | Self::FileLimit | Self::Evicted | Self::HelloMemory => {
                Outcome::OverLimit
            }
        }
    }

    pub fn reason(self) -> &'static str {
        match self {
            Self::NotAllowed => "the client's address is not allowed",
            Self::NoLongerAllowed => "the client's address is no longer allowed",
            Self::ClientLimit => "the client is at maxConnectionsPerClient",
            Self::IngressLimit => "the ingress is at maxConnections",
            Self::FileLimit => "the limit on open files allows no more connections",
            Self::Evicted => "at the limit on connections, it had waited longest for its hello",
            Self::HelloMemory => "unfinished hellos have used up their memory",
        }
    }
}
