//! Finds SNI and ALPN in the body of a ClientHello.
//!
//! Only tls-parser's low-level functions are used: its extension list stops silently at an
//! extension it dislikes, which would hide a later SNI.

use tls_parser::{
    SNIType, TlsExtension, TlsExtensionType, parse_tls_extension_alpn_content,
    parse_tls_extension_sni_content, parse_tls_extension_unknown, parse_tls_handshake_client_hello,
};

use super::hello::HelloError::{self, Malformed};
use super::hello::{AlpnList, Hello};
use crate::model::hostname::Hostname;

/// Gives the hello, and whether it offers early data.
pub fn parse(body: &[u8]) -> Result<(Hello, bool), HelloError> {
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
