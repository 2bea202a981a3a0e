//! The two packets that the gateway sends itself. Both are far smaller than the datagram that they answer.

use rustls::Side;

use super::frames::CONNECTION_CLOSE;
use super::id::ConnectionId;
use super::keys::{InitialKeys, two_byte_varint};
use super::packet::Version;

/// The code for a TLS alert is 0x100 plus the alert's number.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CloseCode {
    ConnectionRefused = 0x02,
    UnrecognizedName = 0x170,
    NoApplicationProtocol = 0x178,
}

/// An Initial that ends the connection of the client whose own id is `client`.
pub fn close(version: Version, keys: &InitialKeys, client: ConnectionId, code: CloseCode) -> Option<Vec<u8>> {
    let [high, low] = two_byte_varint(code as u16);
    // The zeros say that no frame is blamed, and no phrase follows.
    let frame = [CONNECTION_CLOSE as u8, high, low, 0, 0];
    keys.seal(Side::Server, version, [client, keys.id], 0, &frame)
}

/// Takes the ids as they stand in the client's packet.
pub fn version_negotiation(destination: &[u8], source: &[u8]) -> Vec<u8> {
    let mut packet = vec![0xc0, 0, 0, 0, 0];
    for id in [source, destination] {
        packet.push(id.len() as u8);
        packet.extend(id);
    }
    packet.extend(Version::ALL.into_iter().flat_map(|version| (version as u32).to_be_bytes()));
    packet
}
