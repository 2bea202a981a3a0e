//! Being a service: upgrades, the shutdown delay, and systemd's protocols.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;
use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::harness::*;

const HOST: &str = "shop.test";

#[test]
fn upgrades_refuse_no_connection_and_fail_no_probe() {
    let backend = Backend::named("shop");
    let mut gateway =
        Gateway::options().args(&["--pid-file", "pid"]).start(site("shop", HOST, backend.address));
    let main = Main(gateway.folder.path("pid"));
    let stream = Traffic::stream(gateway.address, HOST);
    let churn = [(); 2].map(|()| Traffic::connections(gateway.address, HOST));
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let started = std::time::Instant::now();
            while !done.load(Relaxed) && started.elapsed() < PATIENCE {
                assert_eq!(gateway.status_of("/readyz"), 200);
            }
        });
        for round in 1..=3 {
            main.upgrade();
            wait_for("the handover", round, || gateway.process.stderr().matches("has taken over").count());
        }
        done.store(true, Relaxed);
    });
    churn.into_iter().for_each(Traffic::finish);
    assert!((0..20).all(|_| gateway.json("/status")["pid"] == main.pid().unwrap()));

    // The first process doesn't stay for its stream, and leaves the pid file to its successor.
    assert!(gateway.process.wait().success());
    stream.finish();
    main.signal(Signal::TERM);
    wait_for("the pid file to go", None, || main.pid());
}

#[test]
fn the_binary_on_disk_is_started_and_if_it_fails_the_old_one_serves_on() {
    let backend = Backend::named("shop");
    let address = free_address();
    let folder = Folder::with(site("shop", HOST, backend.address));
    folder.link("snigate", BINARY);
    let args = ["run", "--admin=off", "--pid-file=pid", "--workers=3", &format!("--listen={address}")];
    let old = Process::spawn(Command::new(folder.path("snigate")).current_dir(folder.path("")).args(args));
    let main = Main(folder.path("pid"));
    wait_until("the gateway", || main.pid().is_some());
    let traffic = Traffic::connections(address, HOST);

    let install = |name: &str, script: &str| {
        folder.write(name, format!("#!/bin/sh\n{script}\n"));
        fs::set_permissions(folder.path(name), fs::Permissions::from_mode(0o755)).unwrap();
        folder.link("snigate", name);
    };
    let assert_fails = |nth, cause: &str| {
        old.signal(Signal::USR2);
        wait_for("the failure", nth, || old.stderr().matches("the upgrade failed").count());
        assert!(old.stderr().contains(cause), "{cause}");
        assert_eq!(main.pid(), Some(old.id() as i32));
    };
    folder.write("config/broken.yaml", "kind: TlsRout");
    assert_fails(1, "exit status: 1");
    folder.remove("config/broken.yaml");
    folder.link("snigate", "missing");
    assert_fails(2, "No such file");

    // With fewer workers, every inherited socket must still be accepted on.
    install("fewer", &format!("exec {BINARY} run --admin=off --pid-file=pid --workers=1 --listen={address}"));
    wait_until("an upgrade", || {
        old.signal(Signal::USR2);
        main.pid() != Some(old.id() as i32)
    });
    wait_until("the handover", || old.stderr().contains("has taken over"));
    assert!((0..30).all(|_| Gateway::who_answers(address, &Hello::to(HOST)) == "shop"));
    traffic.finish();
}

#[test]
fn systemd_passes_a_socket_and_hears_of_readiness_and_of_the_new_main_process() {
    let backend = Backend::named("shop");
    let folder = Folder::with(site("shop", HOST, backend.address));
    let systemd = UnixDatagram::bind(folder.path("notify")).unwrap();
    systemd.set_read_timeout(Some(PATIENCE)).unwrap();
    let heard = || {
        let mut message = [0; 256];
        let len = systemd.recv(&mut message).unwrap();
        String::from_utf8_lossy(&message[..len]).into_owned()
    };
    // The socket is queued on before the gateway exists, as when a connection activates it.
    let socket = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = socket.local_addr().unwrap();
    let early = Peer::connect(address);
    early.send(Hello::to(HOST).bytes());
    let script =
        r#"LISTEN_PID=$$ LISTEN_FDS=1 exec "$0" run --admin off --pid-file pid 3<&0 </dev/null 2>log"#;
    let mut shell = Command::new("sh");
    shell
        .current_dir(folder.path(""))
        .env("NOTIFY_SOCKET", folder.path("notify"))
        .args(["-c", script, BINARY]);
    let mut first = shell.stdin(std::os::fd::OwnedFd::from(socket)).spawn().unwrap();
    let main = Main(folder.path("pid"));

    assert_eq!(heard(), format!("MAINPID={}\nREADY=1\n", first.id()));
    assert_eq!(early.greeting().as_deref(), Some("shop"));
    drop(early);
    main.upgrade();
    assert_eq!(heard(), format!("MAINPID={}\nREADY=1\n", main.pid().unwrap()));
    // systemd waits at a stop only for a process that was its own child when it became the main one.
    let stand_in = heard();
    let stand_in = stand_in.strip_prefix("MAINPID=").unwrap().trim();
    let parent = |pid: &str| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:")?.trim().parse::<i32>().ok())
    };
    assert_eq!(parent(stand_in), main.pid());
    assert_ne!(parent(&main.pid().unwrap().to_string()), Some(first.id() as i32));
    assert_eq!(heard(), format!("MAINPID={}\nREADY=1\n", main.pid().unwrap()));
    assert_eq!(parent(stand_in), main.pid());
    assert_eq!(heard(), "BARRIER=1");
    wait_for("the stand-in to exit", None, || parent(stand_in));
    assert!(first.wait().unwrap().success());
    assert_eq!(Gateway::who_answers(address, &Hello::to(HOST)), "shop");
    main.signal(Signal::TERM);
    assert_eq!(heard(), "STOPPING=1\n");
}

#[test]
fn an_upgrade_keeps_the_last_good_version_of_a_skipped_file() {
    let backend = Backend::named("shop");
    let mut gateway = Gateway::options().args(&["--pid-file=pid", "--on-error=skip"]).start(site(
        "shop",
        HOST,
        backend.address,
    ));
    let main = Main(gateway.folder.path("pid"));
    gateway.reload("kind: [");
    main.upgrade();
    assert!(gateway.process.wait().success());
    assert_eq!(gateway.who_serves(HOST), "shop");
}

#[test]
fn during_the_shutdown_delay_it_is_unready_and_still_accepts() {
    let backend = Backend::named("shop");
    let mut gateway =
        Gateway::options().args(&["--shutdown-delay", "1h"]).start(site("shop", HOST, backend.address));
    gateway.process.signal(Signal::TERM);
    wait_for("unreadiness", 503, || gateway.status_of("/readyz"));
    assert_eq!(gateway.who_serves(HOST), "shop");
    gateway.process.signal(Signal::TERM);
    assert!(gateway.process.wait().success());
}
