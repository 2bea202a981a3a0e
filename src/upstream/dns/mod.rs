//! Resolves endpoints' names as glibc does with `hosts: files dns`, and keeps the answers fresh.
//!
//! The C library itself can't serve: it hides TTLs, blocks a thread for each lookup, and is musl in the static build.

mod error;
mod exchange;
mod follow;
mod hosts;
mod resolv_conf;
mod search;
mod system;

pub use follow::{Answer, Dns, Update};
