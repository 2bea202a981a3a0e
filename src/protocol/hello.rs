//! What is read from a ClientHello, and the ways in which one is refused.

use crate::model::hostname::Hostname;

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
    HeadTooLarge,
    Malformed(&'static str),
    /// The head of a plain HTTP request is malformed.
    BadRequest(&'static str),
    BadProxyHeader(&'static str),
    PlainPostgres,
}

impl HelloError {
    pub fn reason(self) -> &'static str {
        match self {
            Self::NotTls => "the first bytes are not a TLS handshake",
            Self::TooLarge => "the hello is over 64 KiB, or its records over 128 KiB",
            Self::HeadTooLarge => "the request's head is over 64 KiB, or has over 128 headers",
            Self::PlainPostgres => "a PostgreSQL client didn't ask for TLS",
            Self::Malformed(reason) | Self::BadRequest(reason) | Self::BadProxyHeader(reason) => reason,
        }
    }
}

/// The ALPN ids that a client offers, each behind its length as on the wire.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AlpnList(pub(super) Box<[u8]>);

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

    /// The first few ids, which is all that a connection keeps for its record.
    pub fn abridged(self) -> Self {
        const MOST_IDS: usize = 8;
        if self.ids().nth(MOST_IDS).is_some() { Self::from_ids(self.ids().take(MOST_IDS)) } else { self }
    }

    pub fn offers(&self, id: &str) -> bool {
        self.ids().any(|offered| offered == id.as_bytes())
    }
}

/// A list of text, with `hex:` before an id that isn't printable ASCII.
impl serde::Serialize for AlpnList {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.ids().map(|id| match id.iter().all(u8::is_ascii_graphic) {
            true => String::from_utf8_lossy(id),
            false => id.iter().fold("hex:".to_owned(), |text, byte| text + &format!("{byte:02x}")).into(),
        }))
    }
}

/// An id that was written with `hex:` stays that text, so the result is only for showing again.
impl<'de> serde::Deserialize<'de> for AlpnList {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self::from_ids(Vec::<String>::deserialize(deserializer)?.iter().map(String::as_bytes)))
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
