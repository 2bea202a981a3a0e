//! QUIC sessions: a client's datagrams go to one endpoint, and that endpoint's come back.

mod dial;
mod directory;
mod dispatch;
mod handshake;
mod path;
mod ports;
mod rebinding;
mod routing;
mod saved;
mod session;
mod sessions;
mod sorter;
pub(super) mod switchboard;
mod turn;

pub use dispatch::Dispatcher;
pub use ports::{Port, Ports};
pub use rebinding::MAX_PATHS;
pub use saved::SavedSession;
pub use turn::Context;
