//! `snigate demo`: the example in `config/`, with backends that say who answered.

mod backend;

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::Path;

use clap::Parser;

use self::backend::Authority;
use super::flags::{AdminAddr, RunFlags};
use super::{Failure, print, run};
use crate::address::ListenAddr;

const ROUTES: &str = include_str!("../../../config/routes.yaml");
const BACKENDS: &str = include_str!("../../../config/backends.yaml");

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

        let authority = Authority::new().map_err(Failure::system("make certificates"))?;
        let mut backends = BACKENDS.to_owned();
        for (name, port) in SAMPLES {
            let (listener, addr) = bind_loopback(port)?;
            backends = backends.replace(&format!("\"127.0.0.1:{port}\""), &format!("\"{addr}\""));
            backend::spawn(name, listener, &authority).map_err(Failure::system("start a backend"))?;
        }
        write(&config.join("routes.yaml"), ROUTES)?;
        write(&config.join("backends.yaml"), &backends)?;
        write(&folder.path().join("ca.crt"), &authority.pem())?;

        let free = |port| bind_loopback(port).map(|(_, addr)| ListenAddr::One(addr));
        let listen = flags.listen.map_or_else(|| free(8443), Ok)?;
        let admin = flags.admin.map_or_else(|| free(9901).map(|addr| AdminAddr(Some(addr))), Ok)?;
        let flags = RunFlags { config, listen: vec![listen], admin, scope: Vec::new(), ..defaults };
        run::serve(flags, None, || print(instructions(folder.path(), listen.local_target(), admin))).await
    })
}

/// The port asked for, or a free one if that is taken.
fn bind_loopback(port: u16) -> Result<(TcpListener, SocketAddr), Failure> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))
        .or_else(|_| TcpListener::bind((Ipv4Addr::LOCALHOST, 0)));
    listener
        .and_then(|listener| listener.local_addr().map(|addr| (listener, addr)))
        .map_err(Failure::system("listen on loopback"))
}

fn instructions(folder: &Path, gateway: SocketAddr, admin: AdminAddr) -> String {
    let folder = folder.display();
    let client =
        format!("echo | openssl s_client -quiet -verify_quiet -CAfile {folder}/ca.crt -connect {gateway}");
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

  # the same with curl
  curl --noproxy '*' --cacert {folder}/ca.crt --connect-to ::{gateway} https://shop.example.com/

Edit the files in this folder, and the routes change as you save:

  {folder}/config

{admin}Ctrl-C stops the demo and removes the folder.

"
    )
}
