//! Where a server's connections come from, and the PROXY header that may stand before a request.

use std::io::{self, Cursor};
use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};

use crate::model::Networks;
use crate::protocol::proxy;
use crate::sys::backlog::Backlog;

pub enum Incoming {
    Listener(TcpListener),
    Workers(Arc<Backlog>),
}

impl Incoming {
    pub async fn next(&self) -> io::Result<TcpStream> {
        match self {
            Self::Listener(listener) => Ok(listener.accept().await?.0),
            Self::Workers(accepted) => TcpStream::from_std(accepted.pop().await),
        }
    }
}

/// The stream from its request on. A broken header is left in, and so gets a 400.
pub async fn past_header(
    mut stream: TcpStream,
    proxies: &Networks,
) -> io::Result<impl AsyncRead + AsyncWrite + use<>> {
    let mut received = Vec::new();
    if proxies.contains(stream.peer_addr()?.ip().to_canonical()) {
        while stream.read_buf(&mut received).await? > 0 {
            match proxy::read(&received) {
                Ok(None) => continue,
                Ok(Some((_, len))) => drop(received.drain(..len)),
                Err(_) => {}
            }
            break;
        }
    }
    let (read, write) = stream.into_split();
    Ok(tokio::io::join(Cursor::new(received).chain(read), write))
}
