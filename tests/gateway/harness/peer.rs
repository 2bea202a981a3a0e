//! One end of a TCP connection, as a client or a backend.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::LazyLock;
use std::time::Duration;
use std::{fs, thread};

use socket2::{Domain, SockRef, Socket, Type};

use super::{KIB, MIB, PATIENCE, lab, wait_for};

/// Fixed, because autotuning would let megabytes leave the gateway for a peer that isn't reading.
pub(super) const RECEIVE_BUFFER: usize = 64 * KIB;

/// How a stream ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum End {
    Fin,
    Reset,
}

/// `&Peer` can read on one thread while it writes on another.
pub struct Peer {
    pub stream: TcpStream,
}

impl Peer {
    #[track_caller]
    pub fn connect(address: SocketAddr) -> Self {
        let socket = lab::socket_for(address);
        socket.set_recv_buffer_size(RECEIVE_BUFFER).unwrap();
        Self::connect_with(socket, address)
    }

    #[track_caller]
    pub fn connect_with(socket: Socket, address: SocketAddr) -> Self {
        if let Err(error) = socket.connect_timeout(&address.into(), PATIENCE) {
            panic!("connecting to {address}: {error}");
        }
        Self::new(socket.into())
    }

    /// Connects from another loopback address, as another client would.
    #[track_caller]
    pub fn connect_from(source: [u8; 4], address: SocketAddr) -> Self {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.bind(&SocketAddr::from((source, 0)).into()).unwrap();
        socket.connect_timeout(&address.into(), PATIENCE).unwrap();
        Self::new(socket.into())
    }

    pub(super) fn new(stream: TcpStream) -> Self {
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
        Self { stream }
    }

    pub fn socket(&self) -> SockRef<'_> {
        SockRef::from(&self.stream)
    }

    #[track_caller]
    pub fn send(&self, bytes: impl AsRef<[u8]>) {
        (&self.stream).write_all(bytes.as_ref()).expect("sending");
    }

    /// Sends to a gateway that may hang up part-way, and says whether everything was taken.
    pub fn try_send(&self, bytes: impl AsRef<[u8]>) -> bool {
        (&self.stream).write_all(bytes.as_ref()).is_ok()
    }

    /// Sends from `bytes` until the path pushes back, and returns the part that was taken.
    #[track_caller]
    pub fn fill<'a>(&self, bytes: &'a [u8]) -> &'a [u8] {
        let stall = Duration::from_millis(50);
        self.stream.set_write_timeout(Some(stall)).unwrap();
        let mut sent = 0;
        loop {
            assert!(sent < bytes.len(), "no back-pressure after {sent} bytes");
            match (&self.stream).write(&bytes[sent..]) {
                Ok(count) => sent += count,
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => panic!("sending: {error}"),
            }
        }
        self.stream.set_write_timeout(Some(PATIENCE)).unwrap();
        &bytes[..sent]
    }

    /// Sends `bytes`, however many, and checks that `receiver` gets just those.
    #[track_caller]
    pub fn deliver(&self, bytes: &[u8], receiver: &Peer) {
        let received = thread::scope(|scope| {
            scope.spawn(|| self.send(bytes));
            receiver.receive(bytes.len())
        });
        assert_same(&received, bytes);
    }

    #[track_caller]
    pub fn receive(&self, count: usize) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(count);
        let result = (&self.stream).take(count as u64).read_to_end(&mut bytes);
        let got = bytes.len();
        assert!(got == count, "got {got} of {count} bytes, then {result:?}");
        bytes
    }

    #[track_caller]
    pub fn expect(&self, bytes: impl AsRef<[u8]>) {
        let bytes = bytes.as_ref();
        assert_same(&self.receive(bytes.len()), bytes);
    }

    /// Reads to the end of the stream.
    #[track_caller]
    pub fn rest(&self) -> (Vec<u8>, End) {
        self.rest_paced(Duration::ZERO)
    }

    /// Reads to the end of the stream, pausing after every 32 KiB at most.
    #[track_caller]
    pub fn rest_paced(&self, pause: Duration) -> (Vec<u8>, End) {
        let mut bytes = Vec::new();
        let mut chunk = [0; 32 * KIB];
        loop {
            match (&self.stream).read(&mut chunk) {
                Ok(0) => return (bytes, End::Fin),
                Ok(count) => bytes.extend_from_slice(&chunk[..count]),
                Err(error) => match error.kind() {
                    ErrorKind::ConnectionReset => return (bytes, End::Reset),
                    ErrorKind::Interrupted => {}
                    _ => panic!("no end to the stream after {} bytes: {error}", bytes.len()),
                },
            }
            thread::sleep(pause);
        }
    }

    /// Checks that exactly `bytes` are left, followed by `end`.
    #[track_caller]
    pub fn expect_rest(&self, bytes: impl AsRef<[u8]>, end: End) {
        let (received, ended) = self.rest();
        assert_same(&received, bytes.as_ref());
        assert_eq!(ended, end);
    }

    /// Checks that the stream ends, in either way, without another byte.
    #[track_caller]
    pub fn expect_hang_up(&self) {
        assert_same(&self.rest().0, b"");
    }

    /// Reads the greeting of a [`Backend::named`](super::Backend::named). `None` if the gateway
    /// sent an alert or hung up instead.
    #[track_caller]
    pub fn greeting(&self) -> Option<String> {
        const ALERT: u8 = 21;
        let mut name = String::new();
        let mut byte = [0];
        loop {
            match (&self.stream).read_exact(&mut byte).map(|()| byte[0]) {
                Ok(b'\n') => return Some(name),
                Ok(ALERT) => return None,
                Ok(letter) => name.push(letter.into()),
                Err(error) => match error.kind() {
                    ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset => return None,
                    _ => panic!("neither a greeting nor a hang-up: {error}"),
                },
            }
        }
    }

    /// Half-closes.
    #[track_caller]
    pub fn fin(&self) {
        self.stream.shutdown(Shutdown::Write).expect("half-closing");
    }

    /// Aborts the connection, discarding whatever hasn't been [flushed](Self::flush).
    pub fn reset(self) {
        self.socket().set_linger(Some(Duration::ZERO)).unwrap();
    }

    /// Waits until the other end's kernel has acknowledged everything sent.
    #[track_caller]
    pub fn flush(&self) {
        wait_for("an empty send queue", Some(0), || self.send_queue());
    }

    fn send_queue(&self) -> Option<usize> {
        let inode = rustix::fs::fstat(&self.stream).unwrap().st_ino.to_string();
        let read = || fs::read_to_string("/proc/thread-self/net/tcp").unwrap();
        let table =
            if lab::is_open() { lab::within("client", read) + &lab::within("backend", read) } else { read() };
        let queues = table.lines().find_map(|line| {
            let mut columns = line.split_ascii_whitespace();
            let queues = columns.nth(4)?;
            (columns.nth(4)? == inode).then_some(queues)
        })?;
        usize::from_str_radix(queues.split_once(':')?.0, 16).ok()
    }
}

/// Bytes in which a lost, repeated or foreign stretch shows. Different on every call.
pub fn noise(length: usize) -> Vec<u8> {
    // A block is repeated because an unoptimised generator is slow. Its length is prime, so no
    // buffer size is a multiple of it.
    let block: Vec<u8> = (0..length.min(10_007)).map(|_| rand::random()).collect();
    let mut bytes = block.repeat(length.div_ceil(block.len().max(1)));
    bytes.truncate(length);
    bytes
}

/// More [`noise`] than every socket buffer between the two ends can hold.
pub fn flood() -> &'static [u8] {
    static FLOOD: LazyLock<Vec<u8>> = LazyLock::new(|| noise(64 * MIB));
    &FLOOD
}

/// `assert_eq!` that doesn't print megabytes.
#[track_caller]
pub fn assert_same(received: &[u8], expected: &[u8]) {
    if received == expected {
        return;
    }
    let pairs = received.iter().zip(expected);
    let at = pairs.take_while(|(left, right)| left == right).count();
    let excerpt = |bytes: &[u8]| bytes[at..].iter().take(16).copied().collect::<Vec<_>>();
    panic!(
        "received {} bytes, expected {}; from offset {at}, received {:02x?}, expected {:02x?}",
        received.len(),
        expected.len(),
        excerpt(received),
        excerpt(expected),
    );
}
