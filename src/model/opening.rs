//! What an entry of `nonTls` asks of a client's first bytes.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use data_encoding::HEXLOWER_PERMISSIVE;
use serde::{Deserialize, Serialize};

use super::guards::Networks;

/// Far more than any protocol's signature.
const MAX_PREFIX: usize = 256;
pub const SSH_BANNER: &[u8] = b"SSH-";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct OtherMatch {
    pub signature: Signature,
    /// It also takes a client that says nothing for this long.
    pub after_silence: Option<Duration>,
    /// It holds only for these clients. Others go on to the next entry.
    #[serde(rename = "client", default, skip_serializing_if = "Option::is_none")]
    pub clients: Option<Arc<Networks>>,
}

impl OtherMatch {
    /// Whether none of its clients can come to a `later` entry, by any bytes or by silence.
    pub fn keeps_its_clients_from(&self, later: &Self) -> bool {
        let takes_silence_first = |theirs| self.after_silence.is_some_and(|own| own <= theirs);
        self.signature.covers(&later.signature) && later.after_silence.is_none_or(takes_silence_first)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Signature {
    Protocol(KnownProtocol),
    StartsWith(Prefix),
    /// Whatever isn't TLS.
    Rest,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum KnownProtocol {
    Ssh,
    Http,
    OpenVpn,
    Socks5,
    Rdp,
}

impl Signature {
    /// Whether it certainly takes every opening that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        match (self.prefix(), other.prefix()) {
            (Some(own), Some(other)) => other.starts_with(own),
            _ => self == other || *self == Self::Rest,
        }
    }

    /// The bytes that it asks for, if it asks for nothing else.
    pub fn prefix(&self) -> Option<&[u8]> {
        match self {
            Self::StartsWith(prefix) => Some(&prefix.0),
            Self::Protocol(KnownProtocol::Ssh) => Some(SSH_BANNER),
            Self::Protocol(_) | Self::Rest => None,
        }
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Protocol(protocol) => f.write_str(&format!("{protocol:?}").to_lowercase()),
            Self::StartsWith(prefix) => write!(f, "what starts with \"{prefix}\""),
            Self::Rest => f.write_str("what is not TLS"),
        }
    }
}

impl fmt::Display for OtherMatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.signature.fmt(f)?;
        let silence = self.after_silence.filter(|_| self.signature != Signature::Rest);
        if let Some(time) = silence {
            write!(f, ", or {} of silence", super::duration::format(time))?;
        }
        let comma = if silence.is_some() { "," } else { "" };
        self.clients.iter().try_for_each(|clients| write!(f, "{comma} from {clients}"))
    }
}

/// The value of `startsWith`: text, or `hex:` and pairs of digits. It is never empty.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Prefix(Box<[u8]>);

impl FromStr for Prefix {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, &'static str> {
        let bytes = match text.strip_prefix("hex:") {
            Some(digits) => HEXLOWER_PERMISSIVE
                .decode(digits.replace(' ', "").as_bytes())
                .or(Err("after `hex:` write two digits for each byte, as in `hex:0501`"))?,
            None => text.into(),
        };
        match bytes.len() {
            0 => Err("write at least one byte; an entry without `startsWith` takes all the rest"),
            1..=MAX_PREFIX => Ok(Self(bytes.into())),
            _ => Err("it is longer than the limit of 256 bytes"),
        }
    }
}

impl fmt::Display for Prefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_plain = self.0.iter().all(|byte| (b' '..=b'~').contains(byte)) && !self.0.starts_with(b"hex:");
        match is_plain {
            true => f.write_str(&String::from_utf8_lossy(&self.0)),
            false => write!(f, "hex:{}", HEXLOWER_PERMISSIVE.encode(&self.0)),
        }
    }
}

impl TryFrom<String> for Prefix {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, &'static str> {
        text.parse()
    }
}

impl From<Prefix> for String {
    fn from(prefix: Prefix) -> Self {
        prefix.to_string()
    }
}
