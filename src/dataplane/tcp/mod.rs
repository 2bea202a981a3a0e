//! TCP connections: read the hello, route, dial, relay.

mod attempt;
mod connection;
mod dial;
mod preread;
pub mod relay;

pub use connection::{Connection, Context, Next};
pub use dial::DialError;
