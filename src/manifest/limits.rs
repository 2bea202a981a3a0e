//! How large a configuration may be. Each limit is met before the memory for passing it is spent.

use super::diagnostic::Diagnostic;

pub const MAX_FILE_BYTES: u64 = 64 << 20;
pub const MAX_MANIFESTS: usize = 200_000;
/// Deeper than any manifest, and shallow enough to recurse over.
pub const MAX_DEPTH: usize = 64;
/// The most nodes in one file. The largest file of real manifests has some 6,000,000, and one of `0,0,0` five times that.
pub const MAX_NODES: usize = 8_000_000;
pub const MAX_ALIASED_NODES: usize = 1_000_000;
/// Aliases of a few long nodes can add as much as those of many.
pub const MAX_ALIASED_BYTES: usize = 64 << 20;

/// The most diagnostics kept of each severity. Two bytes of input can make a diagnostic, which takes hundreds.
pub const MAX_FINDINGS: usize = 10_000;
/// The route table has an entry for each pair of a match's names and ids.
pub const MAX_EXTRA_ALPN: usize = 32;

#[derive(Clone, Copy, Debug)]
pub enum Excess {
    FileSize,
    Manifests,
    Depth,
    Nodes,
    AliasedNodes,
    AliasedBytes,
}

impl Excess {
    pub fn diagnostic(self) -> Diagnostic {
        let split = "split it into several files";
        let plainly = "write the manifest out more plainly";
        let (message, help) = match self {
            Self::FileSize => ("the file is larger than the limit of 64 MiB", split),
            Self::Manifests => (
                "the configuration has more than the limit of 200,000 manifests",
                "split it among several gateways",
            ),
            Self::Depth => ("nesting is deeper than the limit of 64", plainly),
            Self::Nodes => ("the file has more than the limit of 8,000,000 nodes", split),
            Self::AliasedNodes => ("aliases add more than the limit of 1,000,000 nodes", plainly),
            Self::AliasedBytes => ("aliases add more than the limit of 64 MiB of text", plainly),
        };
        Diagnostic::error(message, help)
    }
}

/// Whether a list is of manifests: one that is a whole document, or that document's `items`.
pub fn holds_manifests(depth: usize, follows_items_key: bool) -> bool {
    depth == 1 || (depth == 2 && follows_items_key)
}
