//! What one version passes to the next in an upgrade, so these may never change their meaning.

use std::path::Path;
use std::sync::Arc;

/// The listening sockets, as descriptor numbers between commas.
pub const SOCKETS_VARIABLE: &str = "SNIGATE_UPGRADE_SOCKETS";
/// The socket between the two processes.
pub const READY_VARIABLE: &str = "SNIGATE_UPGRADE_READY";

/// A file with the manifests being served: JSON pairs of a path and a
/// content, each byte of both as the character of that number.
pub const FILES_VARIABLE: &str = "SNIGATE_UPGRADE_FILES";
/// The content of each file that is being served.
pub type ServedFiles = Vec<(Arc<Path>, Arc<[u8]>)>;
