//! QUIC sessions: a client's datagrams go to one endpoint, and that endpoint's come back.
//!
//! `state`, with `handshake`, makes a session's decisions without I/O. `session` carries them out, with
//! `dial` until an endpoint has answered, and with `offloading` once the kernel may forward.

mod context;
mod dial;
mod dispatch;
mod handshake;
mod offloading;
mod ports;
mod routing;
mod saved;
mod session;
mod sessions;
pub(super) mod shared;
mod sockets;
mod state;
#[cfg(test)]
mod tests;

pub use context::QuicContext;
pub use dispatch::Dispatcher;
pub use ports::{UdpListener, UdpListeners};
pub use saved::SavedSession;
pub use state::MAX_PATHS;
