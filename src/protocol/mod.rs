//! Reads what a client sends first, up to the names in its ClientHello or the Host of its request, without I/O.

mod first_flight;
mod hello;
pub mod http;
mod other;
pub mod postgres;
pub mod proxy;
pub mod quic;
mod records;
#[cfg(test)]
mod tests;

pub use first_flight::{FirstFlight, Part, Protocol, SavedFlight};
pub use hello::{Alert, AlpnList, Hello, HelloError};
pub use other::{OtherProtocol, opens_with};
pub use records::HelloReader;
