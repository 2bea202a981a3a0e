//! Why a lookup gave no address.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use hickory_proto::op::ResponseCode;

#[derive(Debug, thiserror::Error)]
pub enum LookupError {
    #[error("no such name (tried {})", .0.join(", "))]
    NoSuchName(Vec<String>),
    #[error("{0} exists, but has no address")]
    NoAddress(String),
    #[error("nameserver {server}, asked for {name}: {fault}")]
    Nameserver { server: SocketAddr, name: String, fault: NameserverFault },
    #[error("no nameserver was asked, because of the resolver option `attempts:0`")]
    NoAttempts,
    #[error("can't find the network interface `{0}`: {1}")]
    Interface(Box<str>, io::Error),
}

/// How one nameserver failed. None of these says anything about the name.
#[derive(Debug, thiserror::Error)]
pub enum NameserverFault {
    #[error("no answer within {} s", .0.as_secs())]
    Timeout(Duration),
    #[error("it answered {}", mnemonic(*.0))]
    Code(ResponseCode),
    #[error("it neither knows the name nor looks names up")]
    NoRecursion,
    #[error("its answer is malformed")]
    Malformed,
    #[error("over TCP: {0}")]
    Tcp(io::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl LookupError {
    pub fn fault(&self) -> Option<&NameserverFault> {
        if let Self::Nameserver { fault, .. } = self { Some(fault) } else { None }
    }
}

/// The word that `dig` and nameservers' logs use.
fn mnemonic(code: ResponseCode) -> String {
    format!("{code:?}").to_uppercase()
}
