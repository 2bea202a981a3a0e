//! Real QUIC at both ends, with every byte checked. A stream asks for so many bytes of a seed's pattern.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::{Connection, Endpoint, RecvStream, SendStream, TransportConfig};
use tokio::runtime::{Builder, Runtime};

use super::pattern::{Cursor, Direction};
use super::tls;

const IDLE: Duration = Duration::from_secs(110);

pub fn runtime() -> Result<Runtime> {
    Ok(Builder::new_current_thread().enable_all().build()?)
}

fn transport() -> Result<Arc<TransportConfig>> {
    let mut config = TransportConfig::default();
    config.max_idle_timeout(Some(IDLE.try_into()?));
    Ok(config.into())
}

/// Serves on the current runtime, and begins each answer with `name`.
pub fn serve(address: SocketAddr, name: u8) -> Result<SocketAddr> {
    let mut tls = Arc::unwrap_or_clone(tls::server_config()?);
    tls.alpn_protocols = vec![b"h3".to_vec()];
    let mut config = quinn::ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(tls)?));
    config.transport_config(transport()?);
    let endpoint = Endpoint::server(config, address)?;
    let address = endpoint.local_addr()?;
    tokio::spawn(async move {
        while let Some(incoming) = endpoint.accept().await {
            tokio::spawn(async move {
                let Ok(connection) = incoming.await else { return };
                while let Ok((send, receive)) = connection.accept_bi().await {
                    if let Err(error) = answer(name, send, receive).await {
                        connection.close(1u8.into(), error.to_string().as_bytes());
                    }
                }
            });
        }
    });
    Ok(address)
}

/// A client with a socket of its own.
pub fn client(ip: IpAddr) -> Result<Endpoint> {
    let mut tls = Arc::unwrap_or_clone(tls::client_config()?);
    tls.alpn_protocols = vec![b"h3".to_vec()];
    let mut config = quinn::ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls)?));
    config.transport_config(transport()?);
    let mut endpoint = Endpoint::client((ip, 0).into())?;
    endpoint.set_default_client_config(config);
    Ok(endpoint)
}

/// Sends `up` bytes and takes `down`. Gives the backend's name.
pub async fn exchange(connection: &Connection, seed: u64, up: u64, down: u64) -> Result<u8> {
    let (mut send, mut receive) = connection.open_bi().await?;
    send.write_all([seed, down].map(u64::to_be_bytes).as_flattened()).await?;
    write(send, Cursor::new(seed, Direction::ToBackend), up).await?;
    let mut name = [0];
    receive.read_exact(&mut name).await?;
    let len = check(receive, Cursor::new(seed, Direction::ToClient)).await?;
    ensure!(len == down, "{len} of {down} bytes came");
    Ok(name[0])
}

async fn answer(name: u8, mut send: SendStream, mut receive: RecvStream) -> Result<()> {
    let mut request = [[0; 8]; 2];
    receive.read_exact(request.as_flattened_mut()).await?;
    let [seed, down] = request.map(u64::from_be_bytes);
    check(receive, Cursor::new(seed, Direction::ToBackend)).await?;
    send.write_all(&[name]).await?;
    write(send, Cursor::new(seed, Direction::ToClient), down).await
}

async fn write(mut send: SendStream, mut cursor: Cursor, len: u64) -> Result<()> {
    while cursor.passed() < len {
        let chunk = cursor.peek(len - cursor.passed());
        send.write_chunk(chunk.into()).await?;
        cursor.advance(chunk.len());
    }
    Ok(send.finish()?)
}

async fn check(mut receive: RecvStream, mut cursor: Cursor) -> Result<u64> {
    while let Some(chunk) = receive.read_chunk(usize::MAX, true).await? {
        cursor.check(&chunk.bytes)?;
    }
    Ok(cursor.passed())
}
