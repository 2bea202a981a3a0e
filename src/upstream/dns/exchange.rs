//! Asks one nameserver for the addresses of one name, with one socket at a time.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use hickory_proto::op::{Edns, Header, Message, MessageType, Query, ResponseCode};
use hickory_proto::rr::{Name, RData, RecordType};
use hickory_proto::serialize::binary::BinDecodable;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};

use super::system::ResolvConf;
use crate::model::{Family, any_like};

/// The largest datagram that is asked for with `options edns0`, as in glibc.
const EDNS_PAYLOAD: u16 = 1200;
/// Some servers send more than they were offered.
const LARGEST_DATAGRAM: usize = 8192;

/// What a nameserver said of a name's addresses.
pub enum DnsReply {
    Addresses(Vec<IpAddr>, Duration),
    NoSuchName(NegativeTtl),
    NoAddress(NegativeTtl),
    /// The name is an alias of a name that has no address.
    EmptyAlias(NegativeTtl),
}

/// How long the lack of an address holds, if the answer had an SOA record to say.
pub type NegativeTtl = Option<Duration>;

/// How one nameserver failed. None of these says anything about the name.
#[derive(Debug, thiserror::Error)]
pub enum NameserverFault {
    #[error("no answer within {} s", .0.as_millis() as f64 / 1000.0)]
    Timeout(Duration),
    #[error("it answered {}", mnemonic(*.0))]
    Code(ResponseCode),
    #[error("it neither knows the name nor looks names up")]
    NoRecursion,
    #[error("its answer is malformed")]
    Malformed,
    #[error("over TCP: {0}")]
    Tcp(io::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Gives the outcomes for IPv4 and for IPv6.
pub async fn exchange(
    server: SocketAddr,
    name: &Name,
    conf: &ResolvConf,
    timeout: Duration,
) -> [Result<DnsReply, NameserverFault>; 2] {
    let mut questions = [RecordType::A, RecordType::AAAA].map(|family| DnsQuestion::new(name, family, conf));
    match conf.family {
        Some(Family::Ipv6) => questions[0].outcome = Some(Ok(DnsReply::NoAddress(None))),
        None if !conf.options.no_aaaa => {}
        _ => questions[1].outcome = Some(Ok(DnsReply::NoAddress(None))),
    }
    let mut use_tcp = conf.options.use_vc;
    let mut fault = loop {
        let talk = async { talk(DnsSocket::open(server, use_tcp).await?, &mut questions, conf).await };
        match tokio::time::timeout(timeout, talk).await {
            Ok(Ok(true)) => use_tcp = true,
            Ok(Err(error)) => {
                break Some(if use_tcp { NameserverFault::Tcp(error) } else { NameserverFault::Io(error) });
            }
            Ok(Ok(false)) | Err(_) => break None,
        }
    };
    questions.map(|question| {
        question.outcome.unwrap_or_else(|| Err(fault.take().unwrap_or(NameserverFault::Timeout(timeout))))
    })
}

/// Asks the open questions, and says whether it stopped at a truncated answer.
async fn talk(mut socket: DnsSocket, questions: &mut [DnsQuestion], conf: &ResolvConf) -> io::Result<bool> {
    let is_serial = conf.options.single_request || conf.options.single_request_reopen;
    for batch in questions.chunks_mut(if is_serial { 1 } else { 2 }) {
        for question in batch.iter().filter(|question| question.is_open()) {
            socket.send(&question.message.to_vec().map_err(io::Error::other)?).await?;
        }
        while batch.iter().any(DnsQuestion::is_open) {
            let bytes = socket.receive().await?;
            // A truncated message may end in the middle of a record, so its header is read alone.
            let Ok(Header { metadata, .. }) = Header::from_bytes(&bytes) else { continue };
            let is_for = |question: &&mut DnsQuestion| {
                question.is_open()
                    && question.message.metadata.id == metadata.id
                    && metadata.message_type == MessageType::Response
            };
            for question in batch.iter_mut().filter(is_for) {
                if metadata.truncation && matches!(socket, DnsSocket::Udp(_)) {
                    return Ok(true);
                }
                question.outcome = question.read(&bytes);
            }
        }
    }
    Ok(false)
}

struct DnsQuestion {
    message: Message,
    family: RecordType,
    outcome: Option<Result<DnsReply, NameserverFault>>,
}

impl DnsQuestion {
    fn new(name: &Name, family: RecordType, conf: &ResolvConf) -> Self {
        let mut message = Message::query();
        message.metadata.recursion_desired = true;
        message.add_query(Query::query(name.clone(), family));
        if conf.options.edns0 {
            let mut edns = Edns::new();
            edns.set_max_payload(EDNS_PAYLOAD);
            message.set_edns(edns);
        }
        Self { message, family, outcome: None }
    }

    fn is_open(&self) -> bool {
        self.outcome.is_none()
    }

    /// `None` for the answer to some other question.
    fn read(&self, bytes: &[u8]) -> Option<Result<DnsReply, NameserverFault>> {
        let Ok(response) = Message::from_vec(bytes) else { return Some(Err(NameserverFault::Malformed)) };
        let metadata = response.metadata;
        let answers = &response.answers;
        let is_error = !matches!(metadata.response_code, ResponseCode::NoError | ResponseCode::NXDomain);
        // Some servers leave the question out of an error.
        if response.queries != self.message.queries && !(is_error && response.queries.is_empty()) {
            return None;
        }
        // The server has followed any aliases, and the records that it passed limit the TTL too.
        let of_family = answers.iter().filter(|record| record.record_type() == self.family);
        let addresses: Vec<_> = of_family.filter_map(|record| record.data.ip_addr()).collect();
        let ttl = answers.iter().map(|record| Duration::from_secs(record.ttl.into())).min();
        // RFC 2308, section 5.
        let negative = response.authorities.iter().find_map(|record| match &record.data {
            RData::SOA(soa) => Some(Duration::from_secs(record.ttl.min(soa.minimum).into())),
            _ => None,
        });
        let negative = negative.map(|negative| ttl.map_or(negative, |of_aliases| of_aliases.min(negative)));
        Some(match (metadata.response_code, ttl) {
            (code, _) if is_error => Err(NameserverFault::Code(code)),
            (ResponseCode::NXDomain, _) => Ok(DnsReply::NoSuchName(negative)),
            (_, Some(_)) if addresses.is_empty() => Ok(DnsReply::EmptyAlias(negative)),
            (_, Some(ttl)) => Ok(DnsReply::Addresses(addresses, ttl)),
            (_, None) if metadata.authoritative || metadata.recursion_available => {
                Ok(DnsReply::NoAddress(negative))
            }
            (_, None) => Err(NameserverFault::NoRecursion),
        })
    }
}

enum DnsSocket {
    Udp(UdpSocket),
    Tcp(TcpStream),
}

impl DnsSocket {
    /// Each exchange has a new source port, which a forger would have to guess along with the id.
    async fn open(server: SocketAddr, use_tcp: bool) -> io::Result<Self> {
        if use_tcp {
            let stream = TcpStream::connect(server).await?;
            stream.set_nodelay(true)?;
            return Ok(Self::Tcp(stream));
        }
        let socket = UdpSocket::bind(any_like(server)).await?;
        socket.connect(server).await?;
        Ok(Self::Udp(socket))
    }

    async fn send(&mut self, message: &[u8]) -> io::Result<()> {
        match self {
            Self::Udp(socket) => socket.send(message).await.map(drop),
            Self::Tcp(stream) => {
                stream.write_all(&[&(message.len() as u16).to_be_bytes()[..], message].concat()).await
            }
        }
    }

    async fn receive(&mut self) -> io::Result<Vec<u8>> {
        let mut message = Vec::with_capacity(LARGEST_DATAGRAM);
        match self {
            Self::Udp(socket) => socket.recv_buf(&mut message).await?,
            Self::Tcp(stream) => {
                message.resize(stream.read_u16().await?.into(), 0);
                stream.read_exact(&mut message).await?
            }
        };
        Ok(message)
    }
}

/// The word that `dig` and nameservers' logs use.
fn mnemonic(code: ResponseCode) -> String {
    format!("{code:?}").to_uppercase()
}
