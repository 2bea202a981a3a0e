//! Other owners, other kernels, limits and service managers.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixStream};
use std::process::Command;

use crate::harness::*;

const HOST: &str = "shop.test";

/// A copy of the binary that `nobody` may run, in a folder that it may read.
pub fn binary_for_nobody(folder: &Folder) -> std::path::PathBuf {
    assert!(rustix::process::geteuid().is_root(), "this test needs root");
    fs::set_permissions(folder.path(""), Permissions::from_mode(0o755)).unwrap();
    // By another process, so that no child of this one holds the copy open for writing.
    run(Command::new("cp").arg(BINARY).arg(folder.path("snigate"))).exits(0);
    folder.path("snigate")
}

#[test]
fn an_urgent_byte_in_a_hello_is_left_out_wherever_it_falls() {
    let backend = Backend::manual();
    let other = Backend::manual();
    let gateway =
        Gateway::start(yaml![site("shop", HOST, backend.address), site("rest", "*", other.address)]);
    let hello = Hello::to(HOST).bytes();
    for split in 0..hello.len() {
        let client = Peer::connect(gateway.address);
        client.socket().send_out_of_band(&[&hello[..split], b"x"].concat()).unwrap();
        client.send(&hello[split..]);
        backend.accept().expect(&hello);
    }
    other.assert_not_dialled();
}

#[test]
fn the_family_of_a_local_proxy_header_is_ignored() {
    let backend = Backend::named("shop");
    let ingress = Manifest::ingress("edge").spec("acceptProxyProtocol", "127.0.0.0/8");
    let gateway = Gateway::start(yaml![ingress, site("shop", HOST, backend.address)]);
    for rest in [&b"\x11\0\0"[..], b"\x21\0\0", b"\xff\0\x03abc"] {
        let client = gateway.open([b"\r\n\r\n\0\r\nQUIT\n\x20", rest, &Hello::to(HOST).bytes()].concat());
        assert_eq!(client.greeting().as_deref(), Some("shop"));
    }
}

#[test]
fn past_a_limit_on_file_size_lines_are_dropped_and_counted() {
    let backend = Backend::named("shop");
    let gateway = Gateway::options().ulimit("-f 2").args(&["--access-log=access"]).start(site(
        "shop",
        HOST,
        backend.address,
    ));
    wait_until("a line to be dropped", || {
        assert_eq!(gateway.who_serves(HOST), "shop");
        gateway.metric("snigate_access_log_dropped_total", &[]) > 0
    });
    assert_eq!(gateway.who_serves(HOST), "shop");
}

#[test]
fn the_access_log_and_the_service_manager_may_be_sockets_without_a_path() {
    let backend = Backend::named("shop");
    let address = free_address();
    let folder = Folder::with(site("shop", HOST, backend.address));
    let manager =
        UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(address.to_string()).unwrap()).unwrap();
    let (journal, stdout) = UnixStream::pair().unwrap();
    manager.set_read_timeout(Some(PATIENCE)).unwrap();
    journal.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut command = snigate();
    command.args([
        "run",
        "--admin=off",
        "--access-log=/dev/stdout",
        "--log-level=error",
        "--listen",
        &address.to_string(),
    ]);
    command
        .current_dir(folder.path(""))
        .env("NOTIFY_SOCKET", format!("@{address}"))
        .stdout(OwnedFd::from(stdout));
    let mut child = command.spawn().unwrap();

    let mut message = [0; 64];
    let mut line = String::new();
    let heard = manager.recv(&mut message).map(|len| {
        Gateway::who_answers(address, &Hello::to(HOST)) + &String::from_utf8_lossy(&message[..len])
    });
    let logged = BufReader::new(journal).read_line(&mut line);
    child.kill().and_then(|()| child.wait()).unwrap();
    assert_eq!(heard.unwrap(), format!("shopMAINPID={}\nREADY=1\n", child.id()));
    assert!(logged.is_ok() && line.contains(HOST), "{line}");
}

#[test]
#[ignore = "needs strace"]
fn it_starts_and_reloads_where_every_lease_is_refused() {
    let first = Backend::named("first");
    let second = Backend::named("second");
    let folder = Folder::with(site("shop", HOST, first.address));
    let mut strace = Command::new("strace");
    // `-D` leaves the gateway as the test's own child, and `-P` spares the calls on other descriptors.
    strace.args(["-D", "-f", "-o", "trace", "-e", "trace=fcntl", "-e", "inject=fcntl:error=EAGAIN"]);
    strace.arg("-P").arg(folder.path("config")).arg("-P").arg(folder.path(Folder::MAIN)).arg(BINARY);
    let gateway = Gateway::options().command(strace).start_in(folder);
    gateway.folder.write(Folder::MAIN, site("shop", HOST, second.address));
    gateway.wait_until_served_by(HOST, "second");
    assert!(fs::read_to_string(gateway.folder.path("trace")).unwrap().contains("INJECTED"));
}

#[test]
#[ignore = "needs root"]
fn files_of_another_owner_reload_after_writes_that_no_close_follows() {
    let first = Backend::named("first");
    let second = Backend::named("second");
    let folder = Folder::with(site("shop", HOST, first.address));
    let gateway = Gateway::options().command(unprivileged(binary_for_nobody(&folder))).start_in(folder);
    let touch = || {
        run(Command::new("touch").args(["-c", "-m"]).arg(gateway.folder.path(Folder::MAIN)))
            .exits(0)
            .stdout
            .clone()
    };

    touch();
    gateway.folder.replace("config/new.yaml", site("new", "new.test", first.address));
    gateway.wait_until_served_by("new.test", "first");

    // A writer that is really there is still waited for, until the operator says otherwise.
    let mut writer = fs::File::create(gateway.folder.path(Folder::MAIN)).unwrap();
    std::io::Write::write_all(&mut writer, (site("shop", HOST, second.address) + "# more\n").as_bytes())
        .unwrap();
    gateway.wait_for_metric("snigate_config_stale", &[], 1);
    assert_eq!(gateway.who_serves(HOST), "first");
    gateway.process.signal(Signal::HUP);
    gateway.wait_until_served_by(HOST, "second");
}

#[test]
#[ignore = "needs root"]
fn a_socket_from_systemd_that_overlaps_an_ingress_is_named() {
    let socket = TcpListener::bind("0.0.0.0:0").unwrap();
    let port = socket.local_addr().unwrap().port();
    let folder = Folder::with(Manifest::ingress("edge").listen([format!("127.0.0.1:{port}")]).to_string());
    let mut shell = unprivileged("sh");
    shell
        .args(["-c", r#"LISTEN_PID=$$ LISTEN_FDS=1 exec "$0" run --admin off 3<&0 </dev/null"#])
        .arg(binary_for_nobody(&folder));
    let ended = shell.current_dir(folder.path("")).stdin(OwnedFd::from(socket)).output().unwrap();
    Output::from(ended).exits(1).says("was handed a socket for 0.0.0.0").says("ListenStream");
}

#[test]
#[ignore = "needs qemu-user-static"]
fn it_serves_and_times_out_under_an_emulator() {
    let backend = Backend::manual();
    let mut qemu = Command::new(format!("qemu-{}-static", std::env::consts::ARCH));
    qemu.arg(BINARY);
    let route = Manifest::route("shop", [Rule::host(HOST).to("shop").idle_timeout("2s")]);
    let gateway =
        Gateway::options().command(qemu).start(yaml![route, Manifest::deployment("shop", [backend.address])]);
    let (client, server) = gateway.link(HOST, &backend);
    server.deliver(&noise(4 * MIB), &client);
    gateway.wait_for_outcome("idle_timeout", 1);
}
