//! Reads what QUIC leaves in the open: packet headers, and the hello in the Initial packets, whose keys are public.

mod crypto_stream;
mod flight;
mod keys;
mod packet;
#[cfg(test)]
mod tests;

pub use crypto_stream::{CryptoStream, Frames};
pub use flight::{CloseCode, client_initial, close, read_flight, version_negotiation};
pub use keys::InitialKeys;
pub use packet::{
    ConnectionId, Header, LongHeader, MIN_INITIAL, PacketKind, QuicVersion, has_packet,
    is_version_negotiation, packets, packets_of,
};
