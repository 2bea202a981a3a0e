//! Whole packets and flights: the two that the gateway sends itself, and a client's for fuzzing and tests.

use rustls::Side;

use super::crypto_stream::{CONNECTION_CLOSE, CryptoStream};
use super::keys::{InitialKeys, two_byte_varint};
use super::packet::{ConnectionId, MIN_INITIAL, PacketKind, QuicVersion, packets};
use crate::protocol::hello::{Hello, HelloError};

/// The hello of the connection that the first readable Initial opens. `None` if it isn't whole.
pub fn read_flight<'a>(datagrams: impl IntoIterator<Item = &'a [u8]>) -> Result<Option<Hello>, HelloError> {
    let mut known = None;
    let mut stream = CryptoStream::default();
    for datagram in datagrams.into_iter().filter(|datagram| datagram.len() >= MIN_INITIAL) {
        let Some(initial) = packets(datagram).find(|packet| packet.kind == PacketKind::Initial) else {
            continue;
        };
        let mut keys = known.unwrap_or(InitialKeys::new(initial.destination));
        let Some(frames) = keys.open(datagram) else { continue };
        known = Some(keys);
        stream.add(&frames)?;
        if let Some(hello) = stream.hello()? {
            return Ok(Some(hello));
        }
    }
    Ok(None)
}

/// A client's datagram with one Initial of these frames, padded to the least size.
pub fn client_initial(version: QuicVersion, id: &[u8], number: u8, frames: &[u8]) -> Option<Vec<u8>> {
    let id = ConnectionId::new(id)?;
    let mut frames = frames.to_vec();
    frames.resize(frames.len().clamp(MIN_INITIAL - 20, 16_000), 0);
    InitialKeys::new(id).seal(rustls::Side::Client, version, [id, ConnectionId::default()], number, &frames)
}

/// The code for a TLS alert is 0x100 plus the alert's number.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CloseCode {
    ConnectionRefused = 0x02,
    UnrecognizedName = 0x170,
    NoApplicationProtocol = 0x178,
}

/// An Initial that ends the connection of the client whose own id is `client`. It is far smaller than what it answers.
pub fn close(
    version: QuicVersion,
    keys: &InitialKeys,
    client: ConnectionId,
    code: CloseCode,
) -> Option<Vec<u8>> {
    let [high, low] = two_byte_varint(code as u16);
    // The zeros say that no frame is blamed, and no phrase follows.
    let frame = [CONNECTION_CLOSE as u8, high, low, 0, 0];
    keys.seal(Side::Server, version, [client, keys.id], 0, &frame)
}

/// Takes the ids as they stand in the client's packet, which is far larger than this answer.
pub fn version_negotiation(destination: &[u8], source: &[u8]) -> Vec<u8> {
    let mut packet = vec![0xc0, 0, 0, 0, 0];
    for id in [source, destination] {
        packet.push(id.len() as u8);
        packet.extend(id);
    }
    packet.extend(QuicVersion::ALL.into_iter().flat_map(|version| (version as u32).to_be_bytes()));
    packet
}
