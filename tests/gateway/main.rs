//! Black-box scenarios against the `snigate` binary, one module a subject.
//!
//! They are one test binary, so that they link once. Tests that need more than Rust and a C
//! compiler are `#[ignore]`d with the reason; `cargo test -- --include-ignored` runs them too.

// The harness reads socket queues, descriptors and CPU time from /proc.
#![cfg(target_os = "linux")]

#[macro_use]
mod harness;

mod access_log;
mod acme;
mod acme_orders;
mod admin;
mod backends;
mod check;
mod cli;
mod demo;
mod deploy;
mod descriptors;
// The date is changed by a library that only a dynamic binary loads.
#[cfg(not(target_feature = "crt-static"))]
mod domain_clock;
mod domain_state;
mod domains;
mod drain;
mod explain;
mod fail_closed;
mod failing_backends;
mod file_formats;
mod guards;
mod hellos;
mod idle;
mod ignored_fields;
mod ingresses;
#[cfg(feature = "kubernetes")]
mod kubernetes;
mod layout;
mod limits;
mod machine;
mod manual;
mod names;
mod page;
mod pem_files;
mod postgres;
mod probes;
mod proxy_protocol;
mod real_hellos;
mod relay;
mod relay_model;
mod released;
mod reload;
mod routing;
mod saving;
mod sidecar;
mod skipping;
mod status;
mod tenants;
mod tls;
mod upgrade;
mod upstreams;
