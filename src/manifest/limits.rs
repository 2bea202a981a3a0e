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
/// Each connection that isn't TLS is tried against them in turn.
pub const MAX_NON_TLS: usize = 64;
/// How many patterns of `sniRegex` there may be, and how much memory they may compile to together.
pub const MAX_PATTERNS: usize = 10_000;
pub const MAX_PATTERN_BYTES: usize = 32 << 20;
/// A backend by name looks all of these up for each new name.
pub const MAX_TEMPLATES: usize = 8;
pub const MAX_NAMESERVERS: usize = 8;

#[derive(Clone, Copy, Debug)]
pub enum Excess {
    FileSize,
    Manifests,
    Depth,
    Nodes,
    AliasedNodes,
    AliasedBytes,
    Patterns,
    PatternBytes,
}

impl Excess {
    pub fn diagnostic(self) -> Diagnostic {
        let split = "split it into several files";
        let plainly = "write the manifest out more plainly";
        let fewer = "list names and wildcards in `sniHost`, which has no such limit";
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
            Self::Patterns => ("there are more than the limit of 10,000 patterns in `sniRegex`", fewer),
            Self::PatternBytes => {
                ("the patterns in `sniRegex` compile to more than the limit of 32 MiB", fewer)
            }
        };
        Diagnostic::error(message, help)
    }
}

/// Whether a list is of manifests: one that is a whole document, or that document's `items`.
pub fn holds_manifests(depth: usize, follows_items_key: bool) -> bool {
    depth == 1 || (depth == 2 && follows_items_key)
}
