//! The protection of Initial packets, whose keys anyone can derive from the client's first id: RFC 9001 section 5.

use rustls::{Side, quic};

use super::crypto_stream::Frames;
use super::packet::{ConnectionId, LONG_FORM, LongHeader, PacketKind, QuicVersion, packets};

/// The sample that protects a header begins this far behind the start of the packet number.
const MAX_NUMBER_LEN: usize = 4;
const TAG_LEN: usize = 16;
const FIXED_BIT: u8 = 0x40;

/// Opens one client's Initials. They stay under the keys of its first id, though the id in their headers changes.
#[derive(Clone, Copy)]
pub struct InitialKeys {
    pub id: ConnectionId,
    /// One above the highest packet number that has been seen.
    pub next_number: u32,
}

impl InitialKeys {
    pub fn new(id: ConnectionId) -> Self {
        Self { id, next_number: 0 }
    }

    /// `None` unless the datagram has Initials, and all of them are under these keys.
    pub fn open(&mut self, datagram: &[u8]) -> Option<Frames> {
        let initials = packets(datagram).filter(|packet| packet.kind == PacketKind::Initial);
        let payloads: Vec<_> = initials.map(|initial| self.open_one(initial)).collect::<Option<_>>()?;
        (!payloads.is_empty()).then_some(Frames(payloads))
    }

    fn open_one(&mut self, LongHeader { version, packet, number_at, .. }: LongHeader<'_>) -> Option<Vec<u8>> {
        let keys = derive(version, self.id, Side::Server)?.remote;
        let sample = packet.get(number_at + MAX_NUMBER_LEN..)?.get(..keys.header.sample_len())?;
        let mut header = packet[..number_at + MAX_NUMBER_LEN].to_vec();
        let (start, number) = header.split_at_mut(number_at);
        keys.header.decrypt_in_place(sample, &mut start[0], number).ok()?;
        header.truncate(number_at + usize::from(header[0] & 3) + 1);
        let number = self.expand(&header[number_at..]);
        let mut payload = packet[header.len()..].to_vec();
        let len = keys.packet.decrypt_in_place(number, &header, &mut payload).ok()?.len();
        payload.truncate(len);
        self.next_number = self.next_number.max(u32::try_from(number + 1).unwrap_or(u32::MAX));
        Some(payload)
    }

    /// The packet number nearest to the next one that ends in these bytes: RFC 9000 appendix A.3.
    fn expand(&self, low_bytes: &[u8]) -> u64 {
        let next = u64::from(self.next_number);
        let window = 1 << (8 * low_bytes.len());
        let low = low_bytes.iter().fold(0, |low, &byte| low << 8 | u64::from(byte));
        match next & !(window - 1) | low {
            number if number + window / 2 <= next => number + window,
            number if number > next + window / 2 && number >= window => number - window,
            number => number,
        }
    }

    /// An Initial from `side`, with the destination and the source in `ids`. `frames` is 3 to 16,000 bytes.
    pub(super) fn seal(
        &self,
        side: Side,
        version: QuicVersion,
        ids: [ConnectionId; 2],
        number: u8,
        frames: &[u8],
    ) -> Option<Vec<u8>> {
        let keys = derive(version, self.id, side)?.local;
        let type_bits = version.kinds().iter().position(|kind| *kind == PacketKind::Initial)? as u8;
        let mut packet = vec![LONG_FORM | FIXED_BIT | type_bits << 4];
        packet.extend((version as u32).to_be_bytes());
        for id in ids {
            packet.push(id.len() as u8);
            packet.extend(&*id);
        }
        let no_token = 0;
        packet.push(no_token);
        packet.extend(two_byte_varint((1 + frames.len() + TAG_LEN) as u16));
        let number_at = packet.len();
        packet.push(number);
        let mut payload = frames.to_vec();
        let tag = keys.packet.encrypt_in_place(number.into(), &packet, &mut payload).ok()?;
        payload.extend(tag.as_ref());
        let sample = payload.get(MAX_NUMBER_LEN - 1..)?.get(..keys.header.sample_len())?;
        let (start, number) = packet.split_at_mut(number_at);
        keys.header.encrypt_in_place(sample, &mut start[0], number).ok()?;
        packet.extend(payload);
        Some(packet)
    }
}

pub(super) fn two_byte_varint(value: u16) -> [u8; 2] {
    (0x4000 | value).to_be_bytes()
}

fn derive(version: QuicVersion, id: ConnectionId, side: Side) -> Option<quic::Keys> {
    let suite = rustls::crypto::ring::cipher_suite::TLS13_AES_128_GCM_SHA256.tls13()?.quic_suite()?;
    let version = match version {
        QuicVersion::V1 => quic::Version::V1,
        QuicVersion::V2 => quic::Version::V2,
    };
    Some(suite.keys(&id, side, version))
}
