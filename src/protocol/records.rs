//! Joins TLS records until they hold a whole handshake message.

use bytes::BytesMut;
use tls_parser::{MAX_RECORD_LEN, parse_tls_raw_record};

use super::hello::{Hello, HelloError, parse_body};

/// Far above any real hello (post-quantum ones are 2 KiB), and what Go and rustls accept.
const MAX_MESSAGE: usize = 64 * 1024;
/// Leaves room for the headers of small records, and bounds what one client can make us hold.
pub(super) const MAX_RECORDS: usize = 128 * 1024;

const RECORD_HEADER: usize = 5;
pub(super) const MESSAGE_HEADER: usize = 4;
const HANDSHAKE: u8 = 22;
const TLS_MAJOR_VERSION: u8 = 3;
const CLIENT_HELLO: u8 = 1;

/// Reads a hello that arrives in any number of pieces, looking at each record once.
#[derive(Default)]
pub struct HelloReader {
    /// How much of the input is whole records, whose content is in `joined`.
    consumed: usize,
    joined: BytesMut,
    /// Whether the hello that was read offers no early data, and had no byte after it.
    pub(super) is_only_hello: bool,
}

impl HelloReader {
    /// Takes all that the client has sent so far. `None` asks for more.
    pub fn read(&mut self, received: &[u8]) -> Result<Option<Hello>, HelloError> {
        loop {
            let rest = received.get(self.consumed..).unwrap_or_default();
            let Some(record_len) = self.record_len(rest)? else { return Ok(None) };
            let content = &rest[RECORD_HEADER..rest.len().min(record_len)];
            let message_len = message_len(self.joined.iter().chain(content).copied())?;
            let Ok((_, record)) = parse_tls_raw_record(rest) else { return Ok(None) };
            let body = |bytes: &[u8]| Some(parse_body(bytes.get(MESSAGE_HEADER..message_len?)?));
            let ends_here =
                rest.len() == record_len && message_len == Some(self.joined.len() + record.data.len());
            let mut finish = |(hello, has_early_data): (Hello, bool)| {
                self.is_only_hello = ends_here && !has_early_data;
                Some(hello)
            };
            // Nearly every hello is one record, which is read where it lies.
            if self.joined.is_empty()
                && let Some(hello) = body(record.data)
            {
                return hello.map(&mut finish);
            }
            self.joined.extend_from_slice(record.data);
            self.consumed += record_len;
            if let Some(hello) = body(&self.joined) {
                return hello.map(&mut finish);
            }
        }
    }

    /// The memory that this reader holds.
    pub fn held(&self) -> usize {
        self.joined.capacity()
    }

    /// Judges as much of a record's header as there is, and gives the record's size with it.
    fn record_len(&self, record: &[u8]) -> Result<Option<usize>, HelloError> {
        let differs = |at: usize, wanted: u8| record.get(at).is_some_and(|&byte| byte != wanted);
        if differs(0, HANDSHAKE) || differs(1, TLS_MAJOR_VERSION) {
            return Err(match self.consumed {
                0 => HelloError::NotTls,
                _ => HelloError::Malformed("another kind of record interrupts the hello"),
            });
        }
        let [_, _, _, high, low, ..] = *record else { return Ok(None) };
        let len = u16::from_be_bytes([high, low]);
        if len == 0 || len > MAX_RECORD_LEN {
            return Err(HelloError::Malformed("a record is empty or longer than TLS allows"));
        }
        let len = RECORD_HEADER + usize::from(len);
        if self.consumed + len > MAX_RECORDS {
            return Err(HelloError::TooLarge);
        }
        Ok(Some(len))
    }
}

/// Judges as much of the message's header as there is, and gives the message's size with it.
pub(super) fn message_len(mut message: impl Iterator<Item = u8>) -> Result<Option<usize>, HelloError> {
    if message.next().is_some_and(|kind| kind != CLIENT_HELLO) {
        return Err(HelloError::Malformed("the first message is not a ClientHello"));
    }
    let (Some(high), Some(middle), Some(low)) = (message.next(), message.next(), message.next()) else {
        return Ok(None);
    };
    match u32::from_be_bytes([0, high, middle, low]) as usize {
        len @ ..=MAX_MESSAGE => Ok(Some(MESSAGE_HEADER + len)),
        _ => Err(HelloError::TooLarge),
    }
}
