//! `snigate demo`: the example in `config/`, with backends that say who answered.

mod backend;

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Parser;
use tokio::net::TcpListener;

use super::failure::{Failure, print};
use super::flags::{AdminAddr, ControlFlag, RunFlags};
use super::run;
use crate::domain::issuer::builtin;
use crate::domain::store::{CERTIFICATE, StateFolder};
use crate::model::address::ListenAddr;
use crate::net::bind;
use crate::sidecar::{Credentials, Sidecar};

const ROUTES: &str = include_str!("../../../config/routes.yaml");
const BACKENDS: &str = include_str!("../../../config/backends.yaml");
const DOMAIN: &str = include_str!("../../../config/domain.yaml");

/// The backends in `config/backends.yaml`, with their ports there.
const SAMPLES: [(&str, u16); 4] =
    [("shop", 9441), ("shop-canary", 9442), ("shop-legacy", 9443), ("apps", 9444)];

#[derive(clap::Args)]
pub struct DemoFlags {
    /// Where the gateway listens [default: 127.0.0.1:8443, or a free port]
    #[arg(long, env = "SNIGATE_LISTEN", value_name = "ADDR")]
    listen: Option<ListenAddr>,

    /// The admin address [default: 127.0.0.1:9901, or a free port]
    #[arg(long, env = "SNIGATE_ADMIN", value_name = "ADDR|off")]
    admin: Option<AdminAddr>,
}

pub fn run(flags: DemoFlags) -> Result<(), Failure> {
    let defaults = RunFlags::parse_from(["snigate", "--drain-timeout=1s"]);
    run::block_on(defaults.log, async {
        let folder = tempfile::Builder::new()
            .prefix("snigate-demo-")
            .tempdir()
            .map_err(Failure::system("make a folder"))?;
        let config = folder.path().join("config");
        let write = |path: &Path, text: &str| {
            std::fs::write(path, text).map_err(Failure::system("write the demo's files"))
        };
        std::fs::create_dir(&config).map_err(Failure::system("make a folder"))?;

        let state = folder.path().join("state");
        let store = StateFolder::new(Some(state.clone()), None);
        // Created first, so that `open_or_create` doesn't warn of a new CA.
        let authority = builtin::create(&store)
            .and_then(|()| builtin::open_or_create(&store))
            .map_err(Failure::system("make a CA"))?;
        let mut backends = BACKENDS.to_owned();
        for (name, port) in SAMPLES {
            let (listener, addr) = bind_loopback(port)?;
            backends = backends.replace(&format!("\"127.0.0.1:{port}\""), &format!("\"{addr}\""));
            backend::spawn(name, listener, &authority).map_err(Failure::system("start a backend"))?;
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
fn start_api(folder: PathBuf) -> Result<SocketAddr, Failure> {
    let (plain, plain_addr) = bind_loopback(0)?;
    let (secure, addr) = bind_loopback(9445)?;
    backend::spawn_plain("api, by way of a sidecar", plain);
    let credentials = Credentials { folder, client_ca: None, allowed: Vec::new(), alpn: Vec::new() };
    let sidecar = Sidecar {
        forward: plain_addr.to_string(),
        idle_timeout: Duration::from_secs(3600),
        ..Sidecar::default()
    };
    tokio::spawn(async {
        while !credentials.folder.join(CERTIFICATE).exists() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        sidecar.serve(secure, credentials, std::future::pending::<()>()).await
    });
    Ok(addr)
}

/// The port asked for, or a free one if that is taken.
fn bind_loopback(port: u16) -> Result<(TcpListener, SocketAddr), Failure> {
    let bind = |port| bind::listener(ListenAddr::One((Ipv4Addr::LOCALHOST, port).into()));
    let listener = bind(port).or_else(|_| bind(0))?;
    let addr = listener.local_addr().map_err(Failure::system("listen on loopback"))?;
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
