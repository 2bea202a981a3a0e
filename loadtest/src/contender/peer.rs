//! The other proxies, each tuned for speed: one worker, no logs, names in a map.

use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};

use super::Setting;
use super::process::{self, Process};
use crate::backend::BACKLOG;
use crate::names::Dial;

#[derive(Clone, Copy)]
pub enum Peer {
    Haproxy { splice: bool },
    Nginx { buffer: &'static str },
    Sniproxy,
}

/// No one setting is best at everything, so each proxy enters with those that win somewhere.
pub const PEERS: [(&str, Peer); 5] = [
    ("haproxy", Peer::Haproxy { splice: false }),
    ("haproxy-splice", Peer::Haproxy { splice: true }),
    ("nginx-16k", Peer::Nginx { buffer: "16k" }),
    ("nginx-256k", Peer::Nginx { buffer: "256k" }),
    ("sniproxy", Peer::Sniproxy),
];

impl Peer {
    pub fn is_installed(self) -> bool {
        match self {
            Self::Nginx { .. } => self.program().is_some_and(|nginx| nginx_stream(&nginx).is_some()),
            _ => self.program().is_some(),
        }
    }

    pub fn version(self) -> Option<String> {
        let flag = if let Self::Sniproxy = self { "-V" } else { "-v" };
        process::version(&self.program()?, flag)
    }

    /// Returns the process and the address that it serves.
    pub fn start(
        self,
        setting: &Setting,
        folder: &Path,
        backend: SocketAddr,
    ) -> Result<(Process, SocketAddr)> {
        let program = self.program().context("it isn't installed")?;
        let [listen] = process::free_addresses()?;
        let site = Site { setting, folder, listen, backend };
        let config = folder.join("proxy.conf");
        let mut command = Process::command_at(listen.ip(), &program, setting.core)?;
        let text = match self {
            Self::Haproxy { splice } => {
                command.args(["-db", "-f"]).arg(&config);
                site.haproxy(splice)?
            }
            Self::Nginx { buffer } => {
                command.arg("-p").arg(folder).arg("-c").arg(&config);
                site.nginx(&nginx_stream(&program).unwrap_or_default(), buffer)
            }
            Self::Sniproxy => {
                let files = (2 * setting.connections).to_string();
                command.args(["-f", "-n", &files, "-c"]).arg(&config);
                site.sniproxy()
            }
        };
        fs::write(&config, text)?;
        Ok((Process::start(command, folder, || TcpStream::connect(listen).is_ok())?, listen))
    }

    /// nginx as a UDP proxy, which reads no name. Its listener's buffers are as large as snigate's.
    pub fn start_udp(core: usize, folder: &Path, backend: SocketAddr) -> Result<(Process, SocketAddr)> {
        let program = Self::Nginx { buffer: "" }.program().context("nginx isn't installed")?;
        let (load_module, [listen]) =
            (nginx_stream(&program).unwrap_or_default(), process::free_addresses()?);
        let text = format!(
            "{load_module}
daemon off;
master_process off;
pid nginx.pid;
error_log stderr;
events {{ worker_connections 16000; multi_accept on; }}
stream {{ server {{ listen {listen} udp rcvbuf=4m sndbuf=4m; proxy_pass {backend}; }} }}
"
        );
        fs::write(folder.join("proxy.conf"), text)?;
        let mut command = Process::command_at(listen.ip(), &program, core)?;
        command.arg("-p").arg(folder).args(["-c", "proxy.conf"]);
        Ok((Process::start(command, folder, || folder.join("nginx.pid").exists())?, listen))
    }

    fn program(self) -> Option<PathBuf> {
        let name = match self {
            Self::Haproxy { .. } => "haproxy",
            Self::Nginx { .. } => "nginx",
            Self::Sniproxy => "sniproxy",
        };
        // An ordinary user's PATH often leaves out where daemons live.
        env::split_paths(&env::var_os("PATH").unwrap_or_default())
            .chain(["/usr/local/sbin", "/usr/sbin"].map(PathBuf::from))
            .map(|folder| folder.join(name))
            .find(|path| path.is_file())
    }
}

/// What every peer's configuration is made from.
struct Site<'a> {
    setting: &'a Setting,
    folder: &'a Path,
    listen: SocketAddr,
    backend: SocketAddr,
}

impl Site<'_> {
    fn haproxy(&self, splice: bool) -> Result<String> {
        let Self { listen, backend, .. } = self;
        let map = self.folder.join("names.map");
        fs::write(&map, self.each_name(|name| format!("{name} origin\n")))?;
        let map = map.display();
        let connections = self.setting.connections;
        let (pipes, splicing) = if splice {
            ("tune.pipesize 1048576", "option splice-request\n    option splice-response")
        } else {
            ("nosplice", "")
        };
        Ok(format!(
            "global
    nbthread 1
    maxconn {connections}
    {pipes}
defaults
    mode tcp
    timeout connect 5s
    timeout client 1h
    timeout server 1h
    option tcp-smart-connect
    {splicing}
frontend ingress
    bind {listen} defer-accept backlog {BACKLOG}
    tcp-request inspect-delay 10s
    tcp-request content accept if {{ req.ssl_hello_type 1 }}
    use_backend %[req.ssl_sni,lower,map_str({map})]
backend origin
    server only {backend}
"
        ))
    }

    // Without a master process, the worker is our own child and ends with us.
    fn nginx(&self, load_module: &str, buffer: &str) -> String {
        let Self { listen, backend, .. } = self;
        let sockets = 2 * self.setting.connections;
        let (routing, destination) = match self.setting.routes.dial {
            Dial::Declared => (self.nginx_map(), "$destination".to_owned()),
            // It takes any name, so it is spared the lookup of a route.
            Dial::ByName | Dial::Flooded { .. } => (
                format!("resolver {backend} valid=1h ipv6=off;"),
                format!("$ssl_preread_server_name:{}", backend.port()),
            ),
        };
        format!(
            "{load_module}
daemon off;
master_process off;
pid nginx.pid;
error_log stderr;
events {{
    worker_connections {sockets};
    multi_accept on;
}}
stream {{
    {routing}
    server {{
        listen {listen} backlog={BACKLOG};
        ssl_preread on;
        proxy_pass {destination};
        proxy_half_close on;
        proxy_buffer_size {buffer};
    }}
}}
"
        )
    }

    fn nginx_map(&self) -> String {
        let backend = self.backend;
        let hash_size = (4 * self.setting.routes.count).max(2048);
        let names = self.each_name(|name| format!("        {name} origin;\n"));
        format!(
            "map_hash_max_size {hash_size};
    map_hash_bucket_size 256;
    map $ssl_preread_server_name $destination {{
{names}    }}
    upstream origin {{
        server {backend};
    }}"
        )
    }

    fn sniproxy(&self) -> String {
        let Self { listen, backend, .. } = self;
        // Started as root it changes user, and that would cancel the signal that ends it with us.
        let user = if rustix::process::geteuid().is_root() { "user root" } else { "" };
        let names = self.each_name(|name| format!("    ^{name}$ {backend}\n"));
        format!(
            "{user}
error_log {{
    filename /dev/stderr
    priority error
}}
listen {listen} {{
    proto tls
    table names
}}
table names {{
{names}}}
"
        )
    }

    fn each_name(&self, line: impl Fn(String) -> String) -> String {
        self.setting.routes.hosts().map(line).collect()
    }
}

/// The line that gives this nginx its stream module: empty if built in, `None` if it has none.
fn nginx_stream(nginx: &Path) -> Option<String> {
    let output = std::process::Command::new(nginx).arg("-V").output().ok()?;
    let build = String::from_utf8_lossy(&output.stderr);
    if build.split_whitespace().any(|option| option == "--with-stream") {
        return Some(String::new());
    }
    let folder = build.split_whitespace().find_map(|option| option.strip_prefix("--modules-path="))?;
    let module = Path::new(folder).join("ngx_stream_module.so");
    module.is_file().then(|| format!("load_module {};", module.display()))
}
