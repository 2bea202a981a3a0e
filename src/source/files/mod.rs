//! Configuration from a file or a folder, reloaded as it changes.

mod listing;
mod loader;
mod reloader;
mod skipping;
mod snapshot;
mod watcher;

pub use loader::{Loader, OnError, ServedFiles};
pub use reloader::{ReloadHandle, Reloader};
