//! Black-box scenarios against the `snigate` binary, one module a subject.
//!
//! They are one test binary, so that they link once. Tests that need more than Rust and a C
//! compiler are `#[ignore]`d with the reason; `cargo test -- --include-ignored` runs them too.

#[macro_use]
mod harness;

mod access_log;
mod acme;
mod acme_orders;
mod admin;
mod backends;
mod by_name;
mod check;
mod cli;
mod connections;
mod demo;
mod deploy;
mod descriptors;
mod diff;
// The date is changed by a library that only a dynamic binary loads.
#[cfg(not(target_feature = "crt-static"))]
mod domain_clock;
mod domain_state;
mod domains;
mod drain;
mod draining;
mod explain;
mod fail_closed;
mod failing_backends;
mod file_formats;
mod forward;
mod guards;
mod hand_over;
mod hellos;
mod host_maps;
mod http_checks;
mod idle;
mod import;
mod ingresses;
#[cfg(feature = "kubernetes")]
mod kubernetes;
mod layout;
mod limits;
mod live;
mod machine;
mod manual;
mod matches;
mod mistakes;
mod names;
mod non_tls;
#[cfg(feature = "offload")]
mod offload;
mod openshift;
mod page;
mod pem_files;
mod plain_http;
mod postgres;
mod probes;
mod proxy_protocol;
mod quic;
mod real_hellos;
mod recipes;
mod relay;
mod relay_model;
mod released;
mod reload;
mod routing;
mod saving;
mod shared_port;
mod side_doors;
mod sidecar;
mod skipping;
mod standby;
mod status;
mod tenants;
mod tls;
mod transparent;
mod unknown_fields;
mod upgrade;
mod upstreams;
mod waiting;
