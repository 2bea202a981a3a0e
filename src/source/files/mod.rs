//! Configuration from a file or a folder. Only files that have changed are read again.

mod follower;
mod listing;
mod reader;
mod watcher;

pub use follower::{Follower, News, ReloadHandle};
pub use reader::{FileVersion, OnError, Reader, Snapshot, Versions};
