//! The unprotected part of a packet's header: RFC 9000 section 17, and RFC 9369 for version 2.

/// A client pads a datagram that holds an Initial to this size, so that answering it amplifies nothing.
pub const MIN_INITIAL: usize = 1200;
pub(super) const LONG_FORM: u8 = 0x80;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum QuicVersion {
    V1 = 1,
    V2 = 0x6b33_43cf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PacketKind {
    Initial,
    ZeroRtt,
    Handshake,
    Retry,
}

impl QuicVersion {
    pub const ALL: [Self; 2] = [Self::V1, Self::V2];

    /// The kinds of packet, in the order of the two type bits of the first byte.
    pub(super) fn kinds(self) -> [PacketKind; 4] {
        match self {
            Self::V1 => [PacketKind::Initial, PacketKind::ZeroRtt, PacketKind::Handshake, PacketKind::Retry],
            Self::V2 => [PacketKind::Retry, PacketKind::Initial, PacketKind::ZeroRtt, PacketKind::Handshake],
        }
    }
}

pub enum Header<'a> {
    /// What follows the first byte. It begins with the id, whose length only the backend knows.
    Short(&'a [u8]),
    Long(LongHeader<'a>),
    OtherVersion {
        destination: &'a [u8],
        source: &'a [u8],
    },
    /// A Version Negotiation packet counts as unreadable, since it must never be answered.
    Unreadable,
}

#[derive(Clone, Copy)]
pub struct LongHeader<'a> {
    pub version: QuicVersion,
    pub kind: PacketKind,
    pub destination: ConnectionId,
    pub source: ConnectionId,
    pub(super) packet: &'a [u8],
    /// Where the packet number begins.
    pub(super) number_at: usize,
}

impl<'a> Header<'a> {
    /// The header of the datagram's first packet. The fixed bit may be either way, as RFC 9287 allows.
    pub fn of(datagram: &'a [u8]) -> Self {
        match datagram.split_first() {
            Some((first, rest)) if first & LONG_FORM == 0 => Self::Short(rest),
            _ => Self::long(datagram).unwrap_or(Self::Unreadable),
        }
    }

    fn long(datagram: &'a [u8]) -> Option<Self> {
        let mut rest = Cursor(datagram);
        let first = rest.byte()?;
        let number = u32::from_be_bytes(rest.take(4)?.try_into().ok()?);
        let destination = rest.id()?;
        let source = rest.id()?;
        let Some(version) = QuicVersion::ALL.into_iter().find(|version| *version as u32 == number) else {
            return (number != 0).then_some(Self::OtherVersion { destination, source });
        };
        let kind = version.kinds()[usize::from(first >> 4 & 3)];
        if kind == PacketKind::Initial {
            let _token = rest.counted()?;
        }
        let protected = if kind == PacketKind::Retry { rest.take(rest.0.len())? } else { rest.counted()? };
        let packet = &datagram[..datagram.len() - rest.0.len()];
        Some(Self::Long(LongHeader {
            version,
            kind,
            destination: ConnectionId::new(destination)?,
            source: ConnectionId::new(source)?,
            packet,
            number_at: packet.len() - protected.len(),
        }))
    }
}

/// The datagram's packets with long headers, up to any tail that is no such packet, such as padding.
pub fn packets(mut datagram: &[u8]) -> impl Iterator<Item = LongHeader<'_>> {
    std::iter::from_fn(move || {
        let Header::Long(long) = Header::of(datagram) else { return None };
        datagram = &datagram[long.packet.len()..];
        Some(long)
    })
}

/// The bytes of those of the datagram's packets that are of this kind.
pub fn packets_of(datagram: &[u8], kind: PacketKind) -> Vec<u8> {
    packets(datagram).filter(|packet| packet.kind == kind).flat_map(|packet| packet.packet).copied().collect()
}

/// Whether a server says with this datagram that it lacks the client's version: RFC 8999 section 6.
pub fn is_version_negotiation(datagram: &[u8]) -> bool {
    matches!(datagram, [first, 0, 0, 0, 0, ..] if first & LONG_FORM != 0)
}

pub fn has_packet(datagram: &[u8], kind: PacketKind) -> bool {
    packets(datagram).any(|packet| packet.kind == kind)
}

/// The bytes that are left to read.
pub(super) struct Cursor<'a>(pub &'a [u8]);

impl<'a> Cursor<'a> {
    pub fn take(&mut self, len: usize) -> Option<&'a [u8]> {
        self.0.split_off(..len)
    }

    pub fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    pub fn varint(&mut self) -> Option<u64> {
        let first = self.byte()?;
        let rest = self.take((1 << (first >> 6)) - 1)?;
        Some(rest.iter().fold(u64::from(first & 0x3f), |value, &byte| value << 8 | u64::from(byte)))
    }

    /// Reads a length, and then that many bytes.
    pub fn counted(&mut self) -> Option<&'a [u8]> {
        let len = self.varint()?.try_into().ok()?;
        self.take(len)
    }

    fn id(&mut self) -> Option<&'a [u8]> {
        let len = self.byte()?;
        self.take(len.into())
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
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
