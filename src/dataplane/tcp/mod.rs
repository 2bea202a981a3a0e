//! TCP connections: read the hello, route, dial, relay.

mod attempt;
mod connection;
mod dial;
mod preread;
pub mod relay;
mod turn;

pub use connection::{Connection, Context};
pub use turn::{Cause, Next};
