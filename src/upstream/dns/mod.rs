//! Resolves endpoints' names as glibc does with `hosts: files dns`. [`Resolver::lookup`] looks a name up once, and
//! [`follow`] keeps its answer fresh.
//!
//! The C library can't serve: it hides TTLs, blocks a thread for each lookup, and is musl in the static build. Nor can
//! hickory's resolver, which gives all nameservers one timeout together, stops at the first REFUSED, and lets an outage
//! move a name to a later search domain.

mod error;
mod exchange;
mod follow;
mod resolv_conf;
mod resolver;
mod search;
mod system;

pub use follow::{NameUpdate, follow};
pub use resolver::{DnsAnswer, Resolver};
