//! TCP connections: read the hello, route, dial, relay.

mod attempt;
mod connection;
mod dial;
mod link;
mod offloading;
mod preread;
pub mod relay;
mod reply;
mod routing;
mod saved;
mod turn;

pub use connection::{Connection, TcpContext};
pub use turn::{Cause, Next};
