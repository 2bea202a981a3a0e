//! QUIC sessions: a client's datagrams go to one endpoint, and that endpoint's come back.
//!
//! `state`, with `handshake` and `paths`, makes a session's decisions without I/O. `session` carries them out.

mod context;
mod demux;
mod dial;
mod directory;
mod dispatch;
mod handshake;
mod paths;
mod ports;
mod routing;
mod saved;
mod session;
mod sessions;
mod sockets;
mod state;
pub(super) mod switchboard;
#[cfg(test)]
mod tests;

pub use context::Context;
pub use dispatch::Dispatcher;
pub use paths::MAX_PATHS;
pub use ports::{Port, Ports};
pub use saved::SavedSession;
