//! Both sides of an upgrade, step by step. `dataplane/handover/format.rs` draws the exchange.

mod hand_over;
mod take_over;

use std::io;
use std::time::Duration;

pub use hand_over::hand_over;
pub use take_over::Predecessor;

/// Traffic stands still during the transfer, so a process that is silent for this long is taken to have stalled.
/// With the recovery, a stall then costs under 5 s.
const STALL_TIMEOUT: Duration = Duration::from_secs(4);

fn no_common_format() -> io::Error {
    io::Error::other(
        "the two versions have no hand-over format in common, so restart the gateway to change between them",
    )
}
