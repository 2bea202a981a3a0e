//! Reads what a client sends first, up to the server name and ALPN ids in its ClientHello, without I/O.

mod first_flight;
mod hello;
mod message;
pub mod postgres;
pub mod proxy;
mod records;
#[cfg(test)]
mod tests;

pub use first_flight::{FirstFlight, Part};
pub use hello::{Alert, AlpnList, Hello, HelloError};
pub use records::HelloReader;
