//! Moves bytes between a TLS client and a plain-text workload, with the relay's promises: an end is
//! passed on as an end, and a cut as a reset, each after the bytes before it.

use std::io;
use std::pin::Pin;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use socket2::{SockRef, Socket};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::server::TlsStream;

use crate::net::idle::{IdleClock, KEEPALIVE};
use crate::sys;
use crate::sys::task::locked;

/// One TLS record.
const BUFFER_SIZE: usize = 16 * 1024;
/// Keeps the kernel from queueing megabytes for a peer that doesn't read.
const MAX_UNSENT: u32 = 256 << 10;
/// No event says that a send queue has emptied, so it is looked at, ever more rarely.
const FLUSH_PAUSE: std::ops::Range<Duration> = Duration::from_millis(2)..Duration::from_secs(5);
const ALERT_TIMEOUT: Duration = Duration::from_secs(1);

pub fn tune(stream: &TcpStream) {
    let _ = stream.set_nodelay(true);
    let _ = SockRef::from(stream).set_tcp_keepalive(&KEEPALIVE);
    sys::limit_unsent(&SockRef::from(stream), MAX_UNSENT);
}

/// Closing with unread bytes would send a reset, which can overtake the alert.
pub async fn close_after_alert(mut client: TcpStream) {
    let _ = client.shutdown().await;
    let _ = tokio::time::timeout(ALERT_TIMEOUT, tokio::io::copy(&mut client, &mut tokio::io::sink())).await;
}

/// One end of the connection, which both directions and the idle clock share. Tokio's halves would
/// hide the socket, and a copy of it costs a descriptor.
struct Side<S> {
    stream: Mutex<S>,
    tcp: fn(&S) -> &TcpStream,
    /// A write has failed, and taken the error that a read would have given.
    broken: AtomicBool,
}

impl<S> Side<S> {
    /// Dropping the side resets its connection, unless it has been released.
    fn new(stream: S, tcp: fn(&S) -> &TcpStream) -> io::Result<Self> {
        SockRef::from(tcp(&stream)).set_linger(Some(Duration::ZERO))?;
        Ok(Self { stream: Mutex::new(stream), tcp, broken: false.into() })
    }

    fn release(&self) {
        let _ = self.with_socket(|socket| socket.set_linger(None));
    }

    fn with_socket<T>(&self, action: impl FnOnce(&Socket) -> T) -> T {
        action(&SockRef::from((self.tcp)(&locked(&self.stream))))
    }

    /// Waits until the peer has acknowledged everything, or is gone.
    async fn flushed(&self) {
        let is_sending = |socket: &Socket| {
            sys::unacknowledged(socket).is_some_and(|queued| queued > 0) && socket.peer_addr().is_ok()
        };
        let mut pause = FLUSH_PAUSE.start;
        while self.with_socket(is_sending) {
            tokio::time::sleep(pause).await;
            pause = FLUSH_PAUSE.end.min(2 * pause);
        }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for &Side<S> {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut *locked(&self.stream)).poll_read(context, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for &Side<S> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut *locked(&self.stream)).poll_write(context, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut *locked(&self.stream)).poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut *locked(&self.stream)).poll_shutdown(context)
    }
}

pub async fn relay(client: TlsStream<TcpStream>, workload: TcpStream, idle_timeout: Duration) {
    let Ok(client) = Side::new(client, |tls| tls.get_ref().0) else { return };
    let Ok(workload) = Side::new(workload, |tcp| tcp) else { return };
    let clock = Mutex::new(IdleClock::new(idle_timeout, Instant::now()));
    let both = async {
        let ended = tokio::try_join!(pump(&client, &workload, &clock), pump(&workload, &client, &clock));
        // Only a close has to wait for the send queues, so a reply that lies unread costs nothing until now.
        let Ok(whole) = ended else { return };
        tokio::join!(client.flushed(), workload.flushed());
        if whole == (true, true) {
            client.release();
            workload.release();
        }
    };
    let since_last_send = || {
        let sides = [client.with_socket(sys::since_last_send), workload.with_socket(sys::since_last_send)];
        sides.into_iter().flatten().min()
    };
    tokio::select! {
        () = both => {}
        () = until_idle(&clock, since_last_send) => {}
    }
}

/// The source was reset or cut short, and all that it had sent before has been passed on.
struct Aborted;

/// Copies one direction, and says whether the sink has taken everything.
async fn pump(
    mut source: &Side<impl AsyncRead + Unpin>,
    mut sink: &Side<impl AsyncWrite + Unpin>,
    clock: &Mutex<IdleClock>,
) -> Result<bool, Aborted> {
    let mut buffer = Vec::with_capacity(BUFFER_SIZE);
    let whole = loop {
        buffer.clear();
        match source.read_buf(&mut buffer).await {
            Ok(0) => break !source.broken.load(Relaxed),
            Ok(_) => locked(clock).touch(Instant::now()),
            // A TLS stream that ends without close_notify gives an error too.
            Err(_) => break false,
        }
        let send = async {
            sink.write_all(&buffer).await?;
            sink.flush().await
        };
        if let Err(error) = send.await {
            sink.broken.store(error.kind() != io::ErrorKind::BrokenPipe, Relaxed);
            // The other direction goes on, with what the sink had sent.
            return Ok(false);
        }
    };
    if whole {
        let _ = sink.shutdown().await;
        return Ok(true);
    }
    sink.flushed().await;
    Err(Aborted)
}

async fn until_idle(clock: &Mutex<IdleClock>, since_last_send: impl Fn() -> Option<Duration>) {
    loop {
        let deadline = locked(clock).deadline();
        let Some(deadline) = deadline else { return std::future::pending().await };
        tokio::time::sleep_until(deadline.into()).await;
        if locked(clock).has_expired(Instant::now(), &since_last_send) {
            return;
        }
    }
}
