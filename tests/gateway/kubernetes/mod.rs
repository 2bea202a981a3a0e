//! `run --kubernetes` against a real control plane. One takes a while to start, so each test is a
//! sequence of scenarios on one.

mod cluster;
mod domains;
mod gateway_api;

/// Whether the calling test is in its network namespace. If not, it has been run in one.
fn is_isolated() -> bool {
    cluster::is_isolated(&["--ignored", "--exact", std::thread::current().name().unwrap()])
}
