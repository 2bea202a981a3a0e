//! TCP connections: read the hello, route, dial, relay.

mod attempt;
mod cancel;
mod connection;
mod context;
mod dial;
mod link;
mod pipes;
mod preread;
pub mod relay;
mod routing;

pub use connection::Connection;
pub use context::{Cause, Next, Scratch, TcpContext};
