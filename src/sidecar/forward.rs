//! Moves bytes between a TLS client and a plain-text workload, with the relay's promises: an end is
//! passed on as an end, and a cut as a reset, each after the bytes before it.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use socket2::{SockRef, Socket};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::server::TlsStream;

use crate::dataplane::tcp::relay::{IdleClock, KEEPALIVE};
use crate::sys;
use crate::sys::task::locked;

/// One TLS record.
const BUFFER_SIZE: usize = 16 * 1024;
const FLUSH_POLL: Duration = Duration::from_millis(20);
const ALERT_TIMEOUT: Duration = Duration::from_secs(1);

pub fn tune(stream: &TcpStream) {
    let _ = stream.set_nodelay(true);
    let _ = SockRef::from(stream).set_tcp_keepalive(&KEEPALIVE);
}

/// Closing with unread bytes would send a reset, which can overtake the alert.
pub async fn close_after_alert(mut client: TcpStream) {
    let _ = client.shutdown().await;
    let _ = tokio::time::timeout(ALERT_TIMEOUT, tokio::io::copy(&mut client, &mut tokio::io::sink())).await;
}

/// One end of the connection. Unless it is released, dropping it resets it.
struct Side {
    socket: Socket,
    /// A write has failed, and taken the error that a read would have given.
    broken: AtomicBool,
}

pub async fn relay(client: TlsStream<TcpStream>, workload: TcpStream, idle_timeout: Duration) {
    tune(&workload);
    let side = |stream: &TcpStream| {
        let socket = SockRef::from(stream).try_clone()?;
        socket.set_linger(Some(Duration::ZERO)).map(|()| Side { socket, broken: false.into() })
    };
    let (Ok(outer), Ok(inner)) = (side(client.get_ref().0), side(&workload)) else { return };
    let clock = Mutex::new(IdleClock::new(idle_timeout, Instant::now()));
    let ((from_client, to_client), (from_workload, to_workload)) =
        (tokio::io::split(client), tokio::io::split(workload));
    let both = async {
        tokio::try_join!(
            pump(from_client, to_workload, [&outer, &inner], &clock),
            pump(from_workload, to_client, [&inner, &outer], &clock)
        )
    };
    tokio::select! {
        ended = both => if ended == Ok((true, true)) {
            for side in [&outer, &inner] {
                let _ = side.socket.set_linger(None);
            }
        },
        () = until_idle(&clock, [&outer, &inner]) => {}
    }
}

/// The source was reset or cut short, and all that it had sent before has been passed on.
#[derive(PartialEq)]
struct Aborted;

/// Copies one direction, and says whether everything was delivered.
async fn pump(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    [source, sink]: [&Side; 2],
    clock: &Mutex<IdleClock>,
) -> Result<bool, Aborted> {
    let mut buffer = vec![0; BUFFER_SIZE];
    let whole = loop {
        let len = match from.read(&mut buffer).await {
            Ok(0) => break !source.broken.load(Relaxed),
            Ok(len) => len,
            // A TLS stream that ends without close_notify gives an error too.
            Err(_) => break false,
        };
        locked(clock).touch(Instant::now());
        if let Err(error) = async {
            to.write_all(&buffer[..len]).await?;
            to.flush().await
        }
        .await
        {
            sink.broken.store(error.kind() != std::io::ErrorKind::BrokenPipe, Relaxed);
            // The other direction goes on, with what the sink had sent.
            return Ok(false);
        }
    };
    if whole {
        let _ = to.shutdown().await;
    }
    flushed(sink).await;
    if whole { Ok(true) } else { Err(Aborted) }
}

async fn flushed(side: &Side) {
    while side.socket.peer_addr().is_ok()
        && sys::unacknowledged(&side.socket).is_some_and(|queued| queued > 0)
    {
        tokio::time::sleep(FLUSH_POLL).await;
    }
}

async fn until_idle(clock: &Mutex<IdleClock>, sides: [&Side; 2]) {
    loop {
        let deadline = locked(clock).deadline();
        let Some(deadline) = deadline else { return std::future::pending().await };
        tokio::time::sleep_until(deadline.into()).await;
        if locked(clock).has_expired(Instant::now(), || {
            sides.iter().filter_map(|side| sys::since_last_send(&side.socket)).min()
        }) {
            return;
        }
    }
}
