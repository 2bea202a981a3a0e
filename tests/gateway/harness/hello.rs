//! ClientHellos, sound or broken.

const HANDSHAKE: u8 = 22;
const CLIENT_HELLO: u8 = 1;
const MAX_RECORD: usize = 16 * 1024;

/// The smallest hello that carries the given extensions, in the order given.
#[derive(Clone, Default)]
pub struct Hello {
    extensions: Vec<u8>,
}

impl Hello {
    pub const SNI: u16 = 0;
    pub const ALPN: u16 = 16;
    pub const PADDING: u16 = 21;

    pub fn nameless() -> Self {
        Self::default()
    }

    pub fn to(host: impl AsRef<[u8]>) -> Self {
        Self::nameless().names(&[host.as_ref()])
    }

    /// Adds one SNI extension.
    pub fn names(self, names: &[&[u8]]) -> Self {
        let entry = |name: &&[u8]| [vec![0], prefixed(2, name)].concat();
        let list: Vec<u8> = names.iter().flat_map(entry).collect();
        self.extension(Self::SNI, &prefixed(2, &list))
    }

    /// Adds one ALPN extension.
    pub fn alpn(self, ids: &[&str]) -> Self {
        let entry = |id: &&str| prefixed(1, id.as_bytes());
        let list: Vec<u8> = ids.iter().flat_map(entry).collect();
        self.extension(Self::ALPN, &prefixed(2, &list))
    }

    pub fn extension(self, kind: u16, body: &[u8]) -> Self {
        self.raw(&kind.to_be_bytes()).raw(&prefixed(2, body))
    }

    /// Appends to the extension block without any framing.
    pub fn raw(mut self, bytes: &[u8]) -> Self {
        self.extensions.extend_from_slice(bytes);
        self
    }

    /// Pads the handshake message, with its header, to `length` bytes.
    pub fn padded_to(self, length: usize) -> Self {
        let padding = vec![0; length - self.message().len() - 4];
        self.extension(Self::PADDING, &padding)
    }

    /// The handshake message, outside any record.
    pub fn message(&self) -> Vec<u8> {
        let version = vec![3, 3];
        let random = vec![0x5a; 32];
        let session = prefixed(1, &[]);
        let ciphers = prefixed(2, &[0x13, 0x01]);
        let compression = prefixed(1, &[0]);
        let extensions = prefixed(2, &self.extensions);
        let body = [version, random, session, ciphers, compression, extensions].concat();
        [vec![CLIENT_HELLO], prefixed(3, &body)].concat()
    }

    /// The hello as it goes on the wire.
    pub fn bytes(&self) -> Vec<u8> {
        records(&self.message(), MAX_RECORD)
    }
}

/// Frames a handshake message in records that carry `size` bytes each.
pub fn records(message: &[u8], size: usize) -> Vec<u8> {
    let record = |chunk| [vec![HANDSHAKE, 3, 1], prefixed(2, chunk)].concat();
    message.chunks(size).flat_map(record).collect()
}

/// `body` behind its length, which takes `width` bytes.
fn prefixed(width: usize, body: &[u8]) -> Vec<u8> {
    let length = body.len().to_be_bytes();
    [&length[length.len() - width..], body].concat()
}
