//! A connection id.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "Vec<u8>", try_from = "Vec<u8>")]
pub struct ConnectionId {
    len: u8,
    bytes: [u8; Self::MAX],
}

impl ConnectionId {
    pub const MAX: usize = 20;

    pub fn new(id: &[u8]) -> Option<Self> {
        let mut bytes = [0; Self::MAX];
        bytes.get_mut(..id.len())?.copy_from_slice(id);
        Some(Self { len: id.len() as u8, bytes })
    }
}

impl std::ops::Deref for ConnectionId {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }
}

impl From<ConnectionId> for Vec<u8> {
    fn from(id: ConnectionId) -> Self {
        id.to_vec()
    }
}

impl TryFrom<Vec<u8>> for ConnectionId {
    type Error = &'static str;

    fn try_from(id: Vec<u8>) -> Result<Self, Self::Error> {
        Self::new(&id).ok_or("a connection id is over 20 bytes")
    }
}
