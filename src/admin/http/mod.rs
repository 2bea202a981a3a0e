//! A small HTTP server with limits of its own, for listeners that must not be held hostage.

mod incoming;
mod message;
mod serve;
mod server;

pub use self::message::{Request, Response, respond, text};
pub use self::serve::{MAX_CONNECTIONS, exchange};
pub use self::server::{Server, Source};
