//! Backends that tell a client who they are, and which PROXY headers came before its bytes.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::thread;

use proxy_header::{Error, ParseConfig, ProxyHeader};
use socket2::SockRef;

use crate::harness::Backend;

/// Stops when dropped.
pub enum Mock {
    Tcp { _backend: Backend },
    Unix(UnixListener),
}

impl Mock {
    pub fn at(address: SocketAddr, tag: &str) -> Self {
        let tag = tag.to_owned();
        Self::Tcp { _backend: Backend::scripted_at(address, move |peer| drop(answer(&peer.stream, &tag))) }
    }

    pub fn at_path(path: &Path, tag: &str) -> Self {
        let listener = UnixListener::bind(path).unwrap();
        let accepting = listener.try_clone().unwrap();
        let tag = tag.to_owned();
        thread::spawn(move || {
            for stream in accepting.incoming().map_while(Result::ok) {
                let tag = tag.clone();
                thread::spawn(move || answer(stream, &tag));
            }
        });
        Self::Unix(listener)
    }
}

impl Drop for Mock {
    fn drop(&mut self) {
        if let Self::Unix(listener) = self {
            let _ = SockRef::from(&*listener).shutdown(Shutdown::Both);
        }
    }
}

/// The answer is an HTTP response whatever the client speaks, so that it also passes a proxy in `mode http`.
/// Its first line comes unasked, which tells a silent client that it has got through.
fn answer(mut stream: impl Read + Write, tag: &str) -> io::Result<()> {
    stream.write_all(b"HTTP/1.1 200 OK\r\n")?;
    let headers = proxy_headers(&mut stream)?;
    let rest = format!("backend: {tag}\r\n{headers}content-length: 0\r\nconnection: close\r\n\r\n");
    stream.write_all(rest.as_bytes())?;
    // To close with bytes unread would send a reset, which may overtake the answer.
    io::copy(&mut stream, &mut io::sink()).map(drop)
}

/// Reads up to the client's own bytes, and gives a line for each PROXY header: there are two if a hop has failed to strip one.
fn proxy_headers(stream: &mut impl Read) -> io::Result<String> {
    let mut lines = String::new();
    let mut bytes = Vec::new();
    loop {
        match ProxyHeader::parse(&bytes, ParseConfig::default()) {
            Ok((header, len)) => {
                let version = if bytes[0] == b'P' { 1 } else { 2 };
                let client = header.proxied_address().map(|ends| ends.source.ip().to_canonical().to_string());
                lines += &format!("proxied: v{version} {}\r\n", client.as_deref().unwrap_or("unknown"));
                bytes.drain(..len);
            }
            Err(Error::BufferTooShort) => {
                let mut chunk = [0; 1024];
                match stream.read(&mut chunk)? {
                    0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                    count => bytes.extend(&chunk[..count]),
                }
            }
            Err(_) => return Ok(lines),
        }
    }
}
