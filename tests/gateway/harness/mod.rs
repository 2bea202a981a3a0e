//! What the scenarios share: a gateway process, its manifests, and both ends of a connection.
//!
//! Everything blocks, gives up after [`PATIENCE`], and panics at the caller's line, so a scenario
//! reads top to bottom. All traffic stays on loopback, or in network namespaces that the test has made.

mod backend;
mod browser;
mod command;
mod domain;
mod folder;
mod gateway;
mod hello;
pub mod lab;
mod manifest;
mod metrics;
mod nameserver;
pub mod namespace;
mod net;
mod pebble;
mod peer;
mod process;
mod stand_in;
pub mod tls;
mod traffic;
mod wait;

pub use rustix::process::Signal;

pub use self::backend::Backend;
pub use self::browser::Browser;
pub use self::command::{BINARY, Output, run, snigate, snigate_under_ulimit, unprivileged};
pub use self::domain::{
    Domain, Sidecar, assert_pair_matches, kill_in_mid_write, plain_workload, plain_workload_at,
};
pub use self::folder::Folder;
pub use self::gateway::{Gateway, Options, RelayPath};
pub use self::hello::{Hello, records};
pub use self::manifest::{Manifest, Rule, site};
pub use self::nameserver::{Entry, Nameserver};
pub use self::namespace::is_isolated;
pub use self::net::{free_address, http, is_listening};
pub use self::pebble::Pebble;
pub use self::peer::{End, Peer, assert_same, flood, noise};
pub use self::process::{Main, Process};
pub use self::stand_in::{Message, StandIn};
pub use self::traffic::Traffic;
pub use self::wait::{PATIENCE, wait_for, wait_until};

pub const KIB: usize = 1024;
pub const MIB: usize = 1024 * KIB;

/// Joins manifests, and pieces of YAML, into the text of one file.
macro_rules! yaml {
    ($($document:expr),+ $(,)?) => {
        [$($document.to_string()),+].concat()
    };
}

/// Turns each `fn scenario(RelayPath)` into the tests `scenario::splice`, `scenario::copy` and `scenario::offload`.
macro_rules! on_every_path {
    ($($scenario:ident),+ $(,)?) => {$(
        mod $scenario {
            use crate::harness::RelayPath;

            #[test]
            fn splice() {
                super::$scenario(RelayPath::Splice);
            }

            #[test]
            fn copy() {
                super::$scenario(RelayPath::Copy);
            }

            #[test]
            #[cfg(feature = "offload")]
            #[ignore = "needs root"]
            fn offload() {
                if crate::harness::lab::enter() {
                    super::$scenario(RelayPath::Offload);
                }
            }
        }
    )+};
}
