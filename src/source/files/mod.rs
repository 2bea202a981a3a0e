//! Configuration from a file or a folder. Only files that have changed are read again.

mod follower;
mod listing;
mod reader;
mod snapshot;
mod watcher;

pub use follower::{Follower, News, ReloadHandle};
pub use reader::{OnError, Reader};
pub use snapshot::{Snapshot, Version, Versions};
