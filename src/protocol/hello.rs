//! What is read from a ClientHello, and the ways in which one is refused.

use tls_parser::{
    SNIType, TlsExtension, TlsExtensionType, parse_tls_extension_alpn_content,
    parse_tls_extension_sni_content, parse_tls_extension_unknown, parse_tls_handshake_client_hello,
};

use self::HelloError::Malformed;
use crate::model::Hostname;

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
    /// A request that has to be the only one doesn't say where it ends.
    LengthRequired,
    BadProxyHeader(&'static str),
    PlainPostgres,
}

impl HelloError {
    pub fn reason(self) -> &'static str {
        match self {
            Self::NotTls => "the first bytes are not a TLS handshake",
            Self::TooLarge => "the hello is over 64 KiB, or its records over 128 KiB",
            Self::HeadTooLarge => "the request's head is over 64 KiB, or has over 128 headers",
            Self::LengthRequired => {
                "a request that `paths` passes on needs a Content-Length, and no Transfer-Encoding"
            }
            Self::PlainPostgres => "a PostgreSQL client didn't ask for TLS",
            Self::Malformed(reason) | Self::BadRequest(reason) | Self::BadProxyHeader(reason) => reason,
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

/// Finds SNI and ALPN in the body of a ClientHello, and says whether it offers early data.
///
/// Only tls-parser's low-level functions are used: its extension list stops silently at an
/// extension it dislikes, which would hide a later SNI.
pub fn parse_body(body: &[u8]) -> Result<(Hello, bool), HelloError> {
    let Ok(([], contents)) = parse_tls_handshake_client_hello(body) else {
        return Err(Malformed("the hello's lengths don't add up"));
    };
    let mut extensions = contents.ext.unwrap_or_default();
    let mut name = None;
    let mut alpn = None;
    let mut has_early_data = false;
    while !extensions.is_empty() {
        let Ok((rest, TlsExtension::Unknown(kind, content))) = parse_tls_extension_unknown(extensions) else {
            return Err(Malformed("an extension runs past the end of the hello"));
        };
        let repeated = match kind {
            TlsExtensionType::ServerName => name.replace(server_name(content)?).is_some(),
            TlsExtensionType::ApplicationLayerProtocolNegotiation => {
                alpn.replace(alpn_list(content)?).is_some()
            }
            _ => false,
        };
        has_early_data |= kind == TlsExtensionType::EarlyData;
        if repeated {
            return Err(Malformed("the SNI or ALPN extension appears twice"));
        }
        extensions = rest;
    }
    Ok((Hello { name, alpn: alpn.unwrap_or_default() }, has_early_data))
}

// The content parsers drop a cut tail without a word, so both callers count the bytes.

fn server_name(content: &[u8]) -> Result<Hostname, HelloError> {
    let Ok((_, TlsExtension::SNI(names))) = parse_tls_extension_sni_content(content) else {
        return Err(Malformed("the SNI extension is broken"));
    };
    match names[..] {
        // The list's length, the name's type and the name's length come before it.
        [(SNIType::HostName, name)] if content.len() == 5 + name.len() => {
            Hostname::from_wire(name).map_err(|_| Malformed("the server name is not a valid name"))
        }
        _ => Err(Malformed("the SNI extension doesn't hold exactly one host name")),
    }
}

fn alpn_list(content: &[u8]) -> Result<AlpnList, HelloError> {
    match parse_tls_extension_alpn_content(content) {
        Ok((_, TlsExtension::ALPN(ids)))
            if !ids.is_empty()
                && ids.iter().all(|id| !id.is_empty())
                && content.len() == 2 + ids.iter().map(|id| 1 + id.len()).sum::<usize>() =>
        {
            Ok(AlpnList(content[2..].into()))
        }
        _ => Err(Malformed("the ALPN extension is broken")),
    }
}
