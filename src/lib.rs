//! snigate is a TLS passthrough gateway: it routes by SNI and ALPN, and never decrypts.
//!
//! The product is the `snigate` command. This library exists to build it, and [`main`] is all that
//! it promises. `ARCHITECTURE.md` is the map of the modules.

// CI denies warnings, so this is its check for dependencies that nothing uses.
#![cfg_attr(not(test), warn(unused_crate_dependencies))]

mod admin;
mod admission;
mod cli;
mod controller;
mod dataplane;
mod domain;
mod import;
#[doc(hidden)]
pub mod internals;
mod manifest;
mod model;
mod net;
mod pki;
mod protocol;
mod route;
mod sidecar;
mod source;
mod sys;
mod telemetry;
mod upstream;
mod view;

pub use cli::main;
