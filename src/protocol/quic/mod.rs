//! Reads what QUIC leaves in the open: packet headers, and the hello in the Initial packets, whose keys are public.

mod crypto_stream;
mod flight;
mod frames;
mod id;
mod keys;
mod packet;
mod reply;
#[cfg(test)]
mod tests;

pub use crypto_stream::CryptoStream;
pub use flight::{client_initial, read_flight};
pub use frames::Frames;
pub use id::ConnectionId;
pub use keys::InitialKeys;
pub use packet::{Header, LongHeader, MIN_INITIAL, PacketKind, Version, has_packet, packets};
pub use reply::{CloseCode, close, version_negotiation};
