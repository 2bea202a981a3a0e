//! Reads and writes whole first flights, for fuzzing and tests.

use super::crypto_stream::CryptoStream;
use super::id::ConnectionId;
use super::keys::InitialKeys;
use super::packet::{MIN_INITIAL, PacketKind, Version, packets};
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
pub fn client_initial(version: Version, id: &[u8], number: u8, frames: &[u8]) -> Option<Vec<u8>> {
    let id = ConnectionId::new(id)?;
    let mut frames = frames.to_vec();
    frames.resize(frames.len().clamp(MIN_INITIAL - 20, 16_000), 0);
    InitialKeys::new(id).seal(rustls::Side::Client, version, [id, ConnectionId::default()], number, &frames)
}
