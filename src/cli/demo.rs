//! `snigate demo`: the example in `config/`, with backends that say who answered.

use std::convert::Infallible;
use std::future::{pending, ready};
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use clap::Parser;
use hyper::StatusCode;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::ServerConfig;
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use super::flags::{AdminAddr, ControlFlag, RunFlags};
use super::output::{CommandResult, OrCant, print};
use super::run;
use crate::admin::http;
use crate::domain::issuer::builtin;
use crate::domain::store::{CERTIFICATE, StateFolder};
use crate::model::ListenAddr;
use crate::net::{Acceptor, bind, tls};
use crate::sidecar::{Credentials, Sidecar};

const ROUTES: &str = include_str!("../../config/routes.yaml");
const BACKENDS: &str = include_str!("../../config/backends.yaml");
const DOMAIN: &str = include_str!("../../config/domain.yaml");

/// The backends in `config/backends.yaml`, with their ports there.
const SAMPLES: [(&str, u16); 4] =
    [("shop", 9441), ("shop-canary", 9442), ("shop-legacy", 9443), ("apps", 9444)];
const LIFETIME: Duration = Duration::from_secs(30 * 24 * 3600);
/// For each backend, and far more than a person who tries the demo opens.
const MAX_CONNECTIONS: usize = 1024;

#[derive(clap::Args)]
pub struct DemoFlags {
    /// Where the gateway listens [default: 127.0.0.1:8443, or a free port]
    #[arg(long, env = "SNIGATE_LISTEN", value_name = "ADDR")]
    listen: Option<ListenAddr>,

    /// The admin address [default: 127.0.0.1:9901, or a free port]
    #[arg(long, env = "SNIGATE_ADMIN", value_name = "ADDR|off")]
    admin: Option<AdminAddr>,
}

pub fn run(flags: DemoFlags) -> CommandResult {
    let defaults = RunFlags::parse_from(["snigate", "--drain-timeout=1s"]);
    run::block_on(defaults.log, async {
        let folder = TempDir::with_prefix("snigate-demo-").or_cant("make a folder")?;
        let config = folder.path().join("config");
        let write = |path: &Path, text: &str| std::fs::write(path, text).or_cant("write the demo's files");
        std::fs::create_dir(&config).or_cant("make a folder")?;

        let state = folder.path().join("state");
        let store = StateFolder::new(Some(state.clone()), None);
        // Created first, so that `open_or_create` doesn't warn of a new CA.
        let authority =
            builtin::create(&store).and_then(|()| builtin::open_or_create(&store)).or_cant("make a CA")?;
        let mut backends = BACKENDS.to_owned();
        for (name, port) in SAMPLES {
            let (listener, addr) = bind_loopback(port)?;
            backends = backends.replace(&format!("\"127.0.0.1:{port}\""), &format!("\"{addr}\""));
            let host = if name == "apps" { "*.apps.example.com" } else { "shop.example.com" };
            let mut tls = tls::server_config(&authority, host, LIFETIME).or_cant("start a backend")?;
            tls.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
            spawn_backend(name, listener, Some(tls));
        }
        write(&config.join("routes.yaml"), ROUTES)?;
        write(&config.join("backends.yaml"), &backends)?;
        let api = start_api(state.join("certificates/demo/api"))?;
        write(&config.join("domain.yaml"), &DOMAIN.replace("127.0.0.1:9445", &api.to_string()))?;

        let free = |port| bind_loopback(port).map(|(_, addr)| ListenAddr::One(addr));
        let listen = flags.listen.map_or_else(|| free(8443), Ok)?;
        let admin = flags.admin.map_or_else(|| free(9901).map(|addr| AdminAddr(Some(addr))), Ok)?;
        let mut flags = RunFlags {
            config: Some(config),
            listen: vec![listen],
            admin,
            metrics: None,
            scope: Vec::new(),
            route: Vec::new(),
            control: ControlFlag { control: Some(folder.path().join("control")) },
            ..defaults
        };
        flags.domains.builtin_ca = true;
        flags.domains.state.state_dir = Some(state);
        run::serve(flags, None, || print(instructions(folder.path(), listen.local_target(), admin))).await
    })
}

/// A plain-text server behind a sidecar, which waits for its Domain's certificate to appear in `folder`.
fn start_api(folder: PathBuf) -> CommandResult<SocketAddr> {
    let (plain, plain_addr) = bind_loopback(0)?;
    let (secure, addr) = bind_loopback(9445)?;
    spawn_backend("api, by way of a sidecar", plain, None);
    let sidecar = Sidecar {
        forward: plain_addr.to_string(),
        credentials: Credentials { cert_dir: folder, ..Credentials::default() },
        idle_timeout: Duration::from_secs(3600),
        ..Sidecar::default()
    };
    tokio::spawn(async {
        while !sidecar.credentials.cert_dir.join(CERTIFICATE).exists() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        sidecar.serve(secure, pending::<()>()).await
    });
    Ok(addr)
}

/// The port asked for, or a free one if that is taken.
fn bind_loopback(port: u16) -> CommandResult<(TcpListener, SocketAddr)> {
    let bind = |port| bind::listener(ListenAddr::One((Ipv4Addr::LOCALHOST, port).into()));
    let listener = bind(port).or_else(|_| bind(0))?;
    let addr = listener.local_addr().or_cant("listen on loopback")?;
    Ok((listener, addr))
}

fn instructions(folder: &Path, gateway: SocketAddr, admin: AdminAddr) -> String {
    let folder = folder.display();
    let client = format!(
        "echo | openssl s_client -quiet -verify_quiet -CAfile {folder}/state/ca/ca.crt -connect {gateway}"
    );
    let admin =
        admin.0.map(|addr| format!("Watch it live at http://{}/\n", addr.local_target())).unwrap_or_default();
    format!(
        "
snigate is running on {gateway}. In another terminal, try:

  # HTTP/2 goes to shop, and one time in ten to shop-canary
  {client} -servername shop.example.com -alpn h2

  # other protocols go to shop-legacy
  {client} -servername shop.example.com -alpn http/1.1

  # a wildcard
  {client} -servername blog.apps.example.com

  # a Domain, whose certificate the gateway has issued and then seen served
  {client} -servername api.example.com

  # with curl
  curl --noproxy '*' --cacert {folder}/state/ca/ca.crt --connect-to ::{gateway} https://shop.example.com/

Edit the files in this folder, and the routes change as you save:

  {folder}/config

{admin}Ctrl-C stops the demo and removes the folder.

"
    )
}

/// Runs a server that answers anything with its own name.
fn spawn_backend(name: &'static str, listener: TcpListener, tls: Option<ServerConfig>) {
    let tls = tls.map(|config| TlsAcceptor::from(Arc::new(config)));
    let handle = move |(stream, _), _| {
        let greeting = greet(name, stream, tls.clone());
        async { drop(greeting.await) }
    };
    let acceptor = Acceptor::new("demo", MAX_CONNECTIONS);
    tokio::spawn(async move { acceptor.run(|| listener.accept(), pending::<()>(), handle).await });
}

async fn greet(name: &str, stream: TcpStream, tls: Option<TlsAcceptor>) -> io::Result<()> {
    let Some(tls) = tls else { return answer(stream, format!("Hello from {name}\n")).await };
    let stream = tls.accept(stream).await?;
    let session = stream.get_ref().1;
    let sni = session.server_name().unwrap_or("none");
    let alpn = String::from_utf8_lossy(session.alpn_protocol().unwrap_or(b"none"));
    let greeting = format!("Hello from {name} (SNI {sni}, ALPN {alpn})\n");
    answer(stream, greeting).await
}

async fn answer(stream: impl AsyncRead + AsyncWrite + Unpin, greeting: String) -> io::Result<()> {
    let service = service_fn(|_| ready(Ok::<_, Infallible>(http::text(StatusCode::OK, greeting.clone()))));
    // Whatever was negotiated, the client may be a person at `openssl s_client`.
    let mut stream = BufReader::new(stream);
    let first = String::from_utf8_lossy(stream.fill_buf().await?).into_owned();
    if first.starts_with("PRI * HTTP/2.0") {
        let builder = http2::Builder::new(TokioExecutor::new());
        builder.serve_connection(TokioIo::new(stream), service).await.map_err(io::Error::other)
    } else if first.contains(" HTTP/1.") {
        let served = http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), service);
        served.await.map_err(io::Error::other)
    } else {
        stream.write_all(greeting.as_bytes()).await?;
        stream.shutdown().await?;
        // A close before the client's own goodbye has been read would reset the connection.
        tokio::io::copy(&mut stream, &mut tokio::io::sink()).await.map(drop)
    }
}
