//! The manual's example of one port for TLS and SSH, with real clients and servers.

use std::fs::{self, Permissions};
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::harness::*;
use crate::manual::read;
use crate::plain_http::{Answer, get};

const EXAMPLE: &str = "docs/examples/shared-443.yaml";
const OFFICE: [u8; 4] = [127, 0, 8, 1];

/// OpenSSH's server, and a key that it accepts. Under root it would need a system folder of its own.
pub struct Sshd {
    address: SocketAddr,
    user: String,
    _process: Process,
    folder: Folder,
}

/// Root runs it as the user `daemon`, since sshd takes systemd's `nobody` for a locked account.
fn as_daemon(program: &str) -> Command {
    let mut command = Command::new(program);
    if rustix::process::geteuid().is_root() {
        command.uid(1).gid(1);
    }
    command
}

impl Sshd {
    pub fn start(address: SocketAddr) -> Self {
        let folder = Folder::empty();
        let here = folder.path("");
        fs::set_permissions(&here, Permissions::from_mode(0o777)).unwrap();
        for key in ["host", "user"] {
            let mut keygen = as_daemon("ssh-keygen");
            run(keygen.args(["-q", "-t", "ed25519", "-N", "", "-f", key]).current_dir(&here)).exits(0);
        }
        let host_key = fs::read_to_string(folder.path("host.pub")).unwrap();
        folder.write("known_hosts", format!("shared {host_key}"));
        let here = here.display();
        folder.write(
            "sshd_config",
            format!(
                "ListenAddress {address}\nHostKey {here}host\nAuthorizedKeysFile {here}user.pub\n\
                 PidFile none\nStrictModes no\nAuthenticationMethods publickey\n"
            ),
        );
        let mut process = Process::spawn(
            as_daemon("/usr/sbin/sshd").args(["-D", "-e", "-f"]).arg(folder.path("sshd_config")),
        );
        wait_until("sshd to listen", || {
            assert!(process.is_running(), "sshd exited as it started");
            is_listening(address)
        });
        let user = run(as_daemon("id").arg("-un")).stdout.trim().to_owned();
        Self { address, user, _process: process, folder }
    }

    /// Logs in at `address`, and reads what `target` sends. Unlike a command, this needs no login shell.
    pub fn tunnel(&self, address: SocketAddr, target: SocketAddr) -> Output {
        run(as_daemon("ssh")
            .current_dir(self.folder.path(""))
            .args(["-F", "none", "-i", "user", "-oBatchMode=yes", "-oIdentityAgent=none"])
            .args(["-oUserKnownHostsFile=known_hosts", "-oHostKeyAlias=shared"])
            .args(["-l", &self.user, "-W", &target.to_string()])
            .args(["-p", &address.port().to_string(), &address.ip().to_string()]))
    }
}

#[test]
fn the_example_loads_without_a_warning() {
    Folder::with(read(EXAMPLE)).snigate(&["check", "--strict"]).exits(0);
}

#[test]
#[ignore = "needs ssh and sshd"]
fn the_example_serves_ssh_public_names_an_office_name_and_port_80() {
    let sshd = Sshd::start(free_address());
    let authority = tls::Authority::generate();
    let cloud_http = plain_workload();
    let [www, cloud, wiki] = ["www", "cloud", "wiki"]
        .map(|name| tls::backend(authority.server(&format!("{name}.example.com")), name));
    let shared = free_address();
    let plain = free_address();
    let mut manifests = read(EXAMPLE).replace("8080", &cloud_http.address.port().to_string());
    for (written, free) in [
        (":443", shared),
        (":80", plain),
        ("127.0.0.1:22", sshd.address),
        ("127.0.0.1:9441", www.address),
        ("127.0.0.1:9442", cloud.address),
        ("127.0.0.1:9443", wiki.address),
    ] {
        let written = format!("\"{written}\"");
        assert!(manifests.contains(&written), "{written}");
        manifests = manifests.replace(&written, &format!("\"{free}\""));
    }
    let gateway = Gateway::start(manifests);

    let text = "a line that crosses the tunnel\n".repeat(10_000);
    let sent = text.clone();
    let target = Backend::scripted(move |peer| peer.send(&sent));
    assert_same(sshd.tunnel(shared, target.address).exits(0).stdout.as_bytes(), text.as_bytes());
    Peer::connect(shared).expect("SSH-2.0-OpenSSH");
    wait_for("both to be counted", 2, || {
        gateway.metric("snigate_connections_total", &[("route", "edge:nonTls")])
    });

    for name in ["www", "cloud"] {
        assert_eq!(tls::fetch(shared, &format!("{name}.example.com"), authority.client()).unwrap(), name);
    }
    assert!(tls::fetch(shared, "wiki.example.com", authority.client()).is_err());
    gateway.wait_for_outcome("denied", 1);
    let from_office = Peer::connect_from(OFFICE, shared);
    let mut client = tls::handshake(from_office, "wiki.example.com", &[], authority.client()).unwrap();
    assert_eq!(tls::get(&mut client).unwrap(), b"wiki");

    let ask = |source, host| Answer::to(&Peer::connect_from(source, plain), get(host, "/a"));
    let outside = [127, 0, 9, 1];
    ask(outside, "www.example.com").redirects_to("https://www.example.com/a");
    assert_eq!(ask(outside, "cloud.example.com").body, "hello");
    assert_eq!(ask(outside, "wiki.example.com").status, 403);
    ask(OFFICE, "wiki.example.com").redirects_to("https://wiki.example.com/a");
    assert_eq!(ask(outside, "unknown.example.com").status, 404);
}
