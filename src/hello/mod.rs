//! Reads the server name and ALPN ids out of a ClientHello, without I/O.

mod message;
mod records;
#[cfg(test)]
mod tests;

pub use records::HelloReader;

use crate::hostname::Hostname;

/// What routing needs to know of a ClientHello.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Hello {
    pub name: Option<Hostname>,
    pub alpn: AlpnList,
}

/// Why a first flight reaches no backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HelloError {
    NotTls,
    TooLarge,
    Malformed(&'static str),
}

impl HelloError {
    pub fn reason(self) -> &'static str {
        match self {
            Self::NotTls => "the first bytes are not a TLS handshake",
            Self::TooLarge => "the hello is over 64 KiB, or its records over 128 KiB",
            Self::Malformed(reason) => reason,
        }
    }
}

/// The ALPN ids that a client offers, each behind its length as on the wire.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AlpnList(Box<[u8]>);

impl AlpnList {
    /// Leaves out ids that the wire can't carry.
    pub fn from_ids<'a>(ids: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let mut list = Vec::new();
        for id in ids {
            if let Ok(len @ 1..) = u8::try_from(id.len()) {
                list.push(len);
                list.extend_from_slice(id);
            }
        }
        Self(list.into())
    }

    pub fn ids(&self) -> impl Iterator<Item = &[u8]> {
        let mut rest = &*self.0;
        std::iter::from_fn(move || {
            let (&len, after) = rest.split_first()?;
            let (id, after) = after.split_at_checked(len.into())?;
            rest = after;
            Some(id)
        })
    }

    pub fn offers(&self, id: &str) -> bool {
        self.ids().any(|offered| offered == id.as_bytes())
    }
}

/// The fatal alerts that tell a client why nothing matched.
#[derive(Clone, Copy)]
pub enum Alert {
    UnrecognizedName = 112,
    NoApplicationProtocol = 120,
}

impl Alert {
    pub fn record(self) -> [u8; 7] {
        [21, 3, 3, 0, 2, 2, self as u8]
    }
}
