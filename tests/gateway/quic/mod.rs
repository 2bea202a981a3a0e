//! QUIC: datagrams made by hand, quinn at both ends, and other projects' clients and servers.

mod flights;
mod forged;
mod limits;
pub mod others;
mod racing;
mod sessions;
pub mod wire;
pub mod with_quinn;
