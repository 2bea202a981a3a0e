//! What the clients and the backend say to each other, and the sockets they say it on.

pub mod dns;
pub mod hello;
pub mod link;
pub mod pattern;
pub mod quic;
pub mod reactor;
pub mod tls;

/// The backend's answer to a hello: about a server's first flight with its certificate chain.
pub const GREETING: u64 = 4096;

/// One request or one reply.
pub const MESSAGE: u64 = 256;

/// A download ends on a multiple of this, so that a lost tail shows. It is prime, so no buffer
/// in between has that size.
pub const BLOCK: u64 = 1_000_003;

/// The most that one read or write moves: large enough to hide the system call, small enough
/// that a ping doesn't wait long behind it.
pub const CHUNK: usize = 128 * 1024;

/// Where a connection stands after it has done what it could.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Needs an event from its socket.
    Waiting,
    /// Has more to do, but lets the others go first.
    Yielded,
    /// Got its reply and stays open.
    Rested,
    /// Ended as it should.
    Closed,
}
