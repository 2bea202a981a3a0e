//! A TLS server that answers anything with its own name.

use std::convert::Infallible;
use std::error::Error;
use std::io;
use std::sync::Arc;

use hyper::StatusCode;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use crate::{http, tls};

const NAMES: [&str; 2] = ["*.example.com", "*.apps.example.com"];

/// A throwaway CA, so that clients can verify the backends.
pub struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub fn new() -> Result<Self, rcgen::Error> {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "snigate demo CA");
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        CertifiedIssuer::self_signed(params, tls::new_key()?).map(Self)
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }
}

pub fn spawn(
    name: &'static str,
    listener: std::net::TcpListener,
    authority: &Authority,
) -> Result<(), Box<dyn Error>> {
    let key = tls::new_key()?;
    let mut params = CertificateParams::new(NAMES.map(String::from))?;
    params.distinguished_name.push(DnType::CommonName, name);
    let certificate = params.signed_by(&key, &authority.0)?;
    let mut config =
        tls::server()?.with_no_client_auth().with_single_cert(vec![certificate.into()], key.into())?;
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    let acceptor = TlsAcceptor::from(Arc::new(config));

    listener.set_nonblocking(true)?;
    let listener = TcpListener::from_std(listener)?;
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(answer(name, stream, acceptor.clone()));
        }
    });
    Ok(())
}

async fn answer(name: &str, stream: TcpStream, acceptor: TlsAcceptor) -> io::Result<()> {
    let stream = acceptor.accept(stream).await?;
    let session = stream.get_ref().1;
    let sni = session.server_name().unwrap_or("none");
    let alpn = String::from_utf8_lossy(session.alpn_protocol().unwrap_or(b"none"));
    let greeting = format!("Hello from {name} (SNI {sni}, ALPN {alpn})\n");
    let reply = greeting.clone();
    let service = service_fn(move |_| {
        std::future::ready(Ok::<_, Infallible>(http::text(StatusCode::OK, reply.clone())))
    });

    // Whatever was negotiated, the client may be a person at `openssl s_client`.
    let mut stream = BufReader::new(stream);
    let first = String::from_utf8_lossy(stream.fill_buf().await?).into_owned();
    if first.starts_with("PRI * HTTP/2.0") {
        http2::Builder::new(TokioExecutor::new())
            .serve_connection(TokioIo::new(stream), service)
            .await
            .map_err(io::Error::other)
    } else if first.contains(" HTTP/1.") {
        http1::Builder::new()
            .keep_alive(false)
            .serve_connection(TokioIo::new(stream), service)
            .await
            .map_err(io::Error::other)
    } else {
        stream.write_all(greeting.as_bytes()).await?;
        stream.shutdown().await
    }
}
