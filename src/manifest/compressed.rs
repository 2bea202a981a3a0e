//! The bytes of a file, as they are kept while it is served.

use std::sync::Arc;

/// Once a file is parsed, only a diagnostic or an upgrade needs its bytes. Manifests repeat themselves so much that
/// they compress to a fraction.
#[derive(Clone)]
pub struct Compressed(Arc<[u8]>);

impl Compressed {
    pub fn new(bytes: &[u8]) -> Self {
        Self(lz4_flex::block::compress_prepend_size(bytes).into())
    }

    pub fn to_vec(&self) -> Vec<u8> {
        lz4_flex::block::decompress_size_prepended(&self.0).expect("only `new` makes these bytes")
    }
}
