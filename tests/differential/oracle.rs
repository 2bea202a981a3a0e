//! Compares our reading of a hello with that of rustls. The fuzz target uses it too.

use std::net::IpAddr;

use rustls::server::Acceptor;
use snigate::internals::HelloReader;

/// The differences are those that `docs/security.md` lists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Comparison {
    RustlsRefuses,
    Same,
    /// rustls takes an IP address in SNI for no name. To us it is text.
    AddressAsName,
    /// For one of the reasons in [`STRICTER`].
    WeRefuse,
}

/// Our reasons to refuse what rustls lets pass.
const STRICTER: [&str; 4] = [
    // An entry of an unknown type follows the name.
    "the SNI extension doesn't hold exactly one host name",
    // The first record, or a later one, has the version of SSL 2 or DTLS.
    "the first bytes are not a TLS handshake",
    "another kind of record interrupts the hello",
    "a record is empty or longer than TLS allows",
];

/// Panics at any other difference.
pub fn compare(bytes: &[u8]) -> Comparison {
    let Some(accepted) = accept(bytes) else { return Comparison::RustlsRefuses };
    let theirs = accepted.client_hello();
    let ours = match HelloReader::default().read(bytes) {
        Ok(Some(ours)) => ours,
        Err(error) if STRICTER.contains(&error.reason()) => return Comparison::WeRefuse,
        other => panic!("rustls accepts what we read as {other:?}: {bytes:02x?}"),
    };

    assert!(ours.alpn.ids().eq(theirs.alpn().into_iter().flatten()), "{ours:?}: {bytes:02x?}");
    let name = ours.name.as_ref().map(|name| name.as_str());
    if theirs.server_name().is_none() && name.is_some_and(|name| name.parse::<IpAddr>().is_ok()) {
        return Comparison::AddressAsName;
    }
    let their_name = theirs.server_name().map(|name| name.strip_suffix('.').unwrap_or(name));
    assert_eq!(name, their_name, "{bytes:02x?}");
    Comparison::Same
}

fn accept(mut bytes: &[u8]) -> Option<rustls::server::Accepted> {
    let mut acceptor = Acceptor::default();
    while acceptor.read_tls(&mut bytes).ok()? > 0 {
        if let Some(accepted) = acceptor.accept().ok()? {
            return Some(accepted);
        }
    }
    None
}
