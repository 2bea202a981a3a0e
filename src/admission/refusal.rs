//! Why a connection is not let in, or loses its place.

use crate::telemetry::Outcome;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", self.reason())]
pub enum Refusal {
    NotAllowed,
    NoLongerAllowed,
    ClientLimit,
    ClientRate,
    IngressLimit,
    NotAllowedByRule,
    RuleRefuses,
    RuleClientLimit,
    RuleClientRate,
    RuleLimit,
    Reserve,
    FileLimit,
    QuicShare,
    Evicted,
    HelloMemory,
    Unconfirmed,
}

impl Refusal {
    pub fn outcome(self) -> Outcome {
        match self {
            Self::NotAllowed | Self::NoLongerAllowed | Self::NotAllowedByRule | Self::RuleRefuses => {
                Outcome::Denied
            }
            _ => Outcome::OverLimit,
        }
    }

    pub fn reason(self) -> &'static str {
        match self {
            Self::NotAllowed => "the client's address is not allowed",
            Self::NoLongerAllowed => "the client's address is no longer allowed",
            Self::ClientLimit => "the client is at maxConnectionsPerClient",
            Self::IngressLimit => "the ingress is at maxConnections",
            Self::ClientRate => "the client is past maxRatePerClient",
            Self::NotAllowedByRule => "the rule doesn't allow the client's address",
            Self::RuleRefuses => "the rule refuses every client",
            Self::RuleClientLimit => "the client is at the rule's maxConnectionsPerClient",
            Self::RuleClientRate => "the client is past the rule's maxRatePerClient",
            Self::RuleLimit => "the route is at the rule's maxConnections",
            Self::Reserve => {
                "the last twentieth of the limit on open files is kept for routes that hold less"
            }
            Self::FileLimit => "the limit on open files allows no more connections",
            Self::QuicShare => "QUIC sessions have half of what TCP leaves of the limit on open files",
            Self::Evicted => "at the limit on connections, it had waited longest for its hello",
            Self::Unconfirmed => "of too many QUIC sessions with an unconfirmed address, it was the oldest",
            Self::HelloMemory => "unfinished hellos have used up their memory",
        }
    }
}
