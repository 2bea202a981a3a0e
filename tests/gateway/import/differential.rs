//! The real nginx, HAProxy and sniproxy on a file, against snigate on that file's import.
//!
//! Both get the same probes, one after the other at the same ports, and must take each to the same backend or refuse it.
//! `SNIGATE_TEST_SEEDS` says how many random files each proxy gets, and `SNIGATE_TEST_FIRST_SEED` where they begin.

mod case;
mod client;
mod haproxy_random;
mod haproxy_written;
mod mock;
mod nginx_random;
mod nginx_written;
mod probe;
mod proxy;
mod random;
mod reach;
mod self_check;
mod sniproxy_random;
mod sniproxy_written;
mod stage;
mod verdict;

use std::thread;

use crate::harness::{Output, namespace};

/// Like the harness's, but a failure shows all that the test printed, which has whole files in it.
///
/// In a network of its own, a dead port such as 127.0.0.1:9 is nobody's, port 53 is free, and a wrong import can reach nothing.
fn is_isolated() -> bool {
    let Some(mut rerun) = namespace::rerun() else { return true };
    rerun.args(["--ignored", "--exact", "--nocapture"]).args(thread::current().name());
    let Output { code, stdout, stderr } = rerun.output().expect("starting unshare").into();
    eprint!("{stderr}");
    assert!(code == Some(0) && stdout.contains("1 passed"), "{stdout}");
    false
}
