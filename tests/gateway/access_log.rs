//! The access log, and the gateway's own log under a flood.

use rustix::fs::{CWD, Mode, OFlags};
use rustix::process::{Resource, Rlimit, getrlimit};
use serde_json::{Value, json};

use crate::harness::*;

const HOST: &str = "shop.test";

#[test]
fn each_connection_gets_one_object_and_text_stays_text() {
    let backend = Backend::manual();
    let gateway =
        Gateway::options().args(&["--access-log", "log"]).start(site("shop", HOST, backend.address));
    let hello = Hello::to(HOST).alpn(&["h2", "a\nb"]).bytes();
    let client = gateway.open(&hello);
    let server = backend.accept();
    server.expect(&hello);
    server.deliver(b"12345", &client);
    let address = client.stream.local_addr().unwrap();
    drop((client, server));

    let line = &gateway.logged("log", 1)[0];
    let expected = json!({
        "client": address, "ingress": "default", "sni": HOST, "alpn": ["h2", "hex:610a62"], "route": "shop", "rule": 0,
        "deploymentConfig": "shop", "endpoint": backend.address, "outcome": "closed", "bytesIn": hello.len(), "bytesOut": 5,
    });
    expected.as_object().unwrap().iter().for_each(|(key, value)| assert_eq!(&line[key], value, "{key}"));
    assert!(line["time"].as_str().unwrap().parse::<jiff::Timestamp>().is_ok() && line["durationMs"].is_u64());

    gateway.who_serves("\"}{\\.test");
    let line = &gateway.logged("log", 2)[1];
    assert_eq!(
        [&line["sni"], &line["route"], &line["outcome"]],
        [&json!("\"}{\\.test"), &Value::Null, &json!("no_route")]
    );
}

#[test]
fn it_is_reopened_on_sigusr1_and_written_out_at_the_exit() {
    let backend = Backend::manual();
    let mut gateway = Gateway::options()
        .args(&["--access-log", "log", "--drain-timeout", "1ms"])
        .start(site("shop", HOST, backend.address));
    gateway.who_serves("other.test");
    gateway.logged("log", 1);
    gateway.folder.rename("log", "log.1");
    gateway.process.signal(Signal::USR1);
    wait_until("a new file", || gateway.folder.path("log").exists());

    let _open = gateway.link(HOST, &backend);
    gateway.process.signal(Signal::TERM);
    gateway.process.wait();
    assert_eq!(gateway.logged("log", 1)[0]["outcome"], "drained");
}

#[test]
fn lines_that_a_full_disk_refuses_are_counted() {
    let gateway =
        Gateway::options().args(&["--access-log", "/dev/full"]).start(site("shop", HOST, free_address()));
    (0..3).for_each(|_| drop(gateway.who_serves("other.test")));
    gateway.wait_for_metric("snigate_access_log_dropped_total", &[], 3);
}

#[test]
fn on_a_disk_that_fills_every_line_is_either_whole_or_counted() {
    const LIMIT: u64 = 4000;
    const CLIENTS: u64 = 40;
    for path in ["log", "-"] {
        let gateway = Gateway::options()
            .workers(1)
            .args(&["--access-log", path, "--log-level=error"])
            .start(site("shop", HOST, free_address()));
        let set_limit = |current| {
            let pid = rustix::process::Pid::from_raw(gateway.process.id() as i32);
            let limit = Rlimit { current, ..getrlimit(Resource::Fsize) };
            rustix::process::prlimit(pid, Resource::Fsize, limit).unwrap();
        };
        let read = || match path {
            "-" => gateway.process.stdout(),
            _ => std::fs::read_to_string(gateway.folder.path(path)).unwrap(),
        };
        let dropped = || gateway.metric("snigate_access_log_dropped_total", &[]);
        let accounted = || read().lines().count() as u64 + dropped();

        // They are all in one write, of which the disk takes a part.
        set_limit(Some(LIMIT));
        let hello = Hello::to("other.test").bytes();
        let _clients =
            gateway.process.while_stopped(|| Vec::from_iter((0..CLIENTS).map(|_| gateway.open(&hello))));
        gateway.wait_for_outcome("no_route", CLIENTS);
        wait_for("every line", CLIENTS, accounted);
        assert!((1..CLIENTS).contains(&dropped()));

        set_limit(None);
        gateway.who_serves("last.test");
        wait_until("the last line", || read().contains("last.test") && read().ends_with('\n'));
        assert_eq!(accounted(), CLIENTS + 1);
        assert!(read().lines().all(|line| serde_json::from_str::<Value>(line).is_ok()), "{}", read());
    }
}

#[test]
fn a_stuck_log_stalls_nothing() {
    let backend = Backend::named("shop");
    let folder = Folder::with(site("shop", HOST, backend.address));
    rustix::fs::mkfifoat(CWD, folder.path("log"), Mode::RWXU).unwrap();
    let _never_read =
        rustix::fs::open(folder.path("log"), OFlags::RDWR | OFlags::CLOEXEC, Mode::empty()).unwrap();
    let mut gateway = Gateway::options().args(&["--access-log", "log"]).start_in(folder);
    let long = "\u{1}".repeat(255);
    let hello = Hello::to("other.test").alpn(&[long.as_str(); 8]);
    wait_until("lines to be dropped", || {
        (0..200).for_each(|_| drop(Gateway::who_answers(gateway.address, &hello)));
        gateway.metric("snigate_access_log_dropped_total", &[]) > 0
    });
    assert_eq!(gateway.who_serves(HOST), "shop");
    gateway.process.signal(Signal::TERM);
    assert!(gateway.process.wait().success());
}

#[test]
fn probes_are_silent_and_a_flood_is_cut_short() {
    let mut gateway =
        Gateway::options().args(&["--log-format", "json"]).start(site("shop", HOST, free_address()));
    (0..100).for_each(|_| drop(Peer::connect(gateway.address)));
    gateway.wait_for_outcome("no_hello", 100);
    (0..500).for_each(|_| gateway.open("GET / HTTP/1.1\r\n").expect_hang_up());
    gateway.process.signal(Signal::TERM);
    gateway.process.wait();

    let log: Vec<Value> =
        gateway.process.stderr().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let outcomes: Vec<_> = log.iter().filter_map(|line| line["outcome"].as_str()).collect();
    assert!(
        (1..=20).contains(&outcomes.len()) && outcomes.iter().all(|outcome| *outcome == "not_tls"),
        "{outcomes:?}"
    );
}

#[test]
fn it_says_who_ended_a_connection_and_which_endpoints_were_tried() {
    let backend = Backend::manual();
    let dead = free_address();
    let manifests = yaml![
        Manifest::route("shop", [Rule::host(HOST).to("shop"), Rule::host("dead.test").to("dead")]),
        Manifest::deployment("shop", [dead, backend.address]),
        Manifest::deployment("dead", [dead])
    ];
    let gateway = Gateway::options().args(&["--access-log=log"]).start(manifests);
    let last = |count, keys: &[&str]| {
        let line = gateway.logged("log", count).pop().unwrap();
        Value::from_iter(keys.iter().map(|key| line.pointer(key).cloned().unwrap_or_default()))
    };

    let (client, server) = gateway.link(HOST, &backend);
    server.deliver(b"x", &client);
    server.reset();
    let keys = ["/outcome", "/endedBy", "/attempts", "/failures/0/endpoint", "/error"];
    assert_eq!(last(1, &keys), json!(["reset", "backend", 2, dead, null]));
    assert!(last(1, &["/connectMs"])[0].is_u64());

    let (client, server) = gateway.link(HOST, &backend);
    server.deliver(b"x", &client);
    client.reset();
    assert_eq!(last(2, &["/outcome", "/endedBy", "/attempts"]), json!(["reset", "client", 1]));

    assert_eq!(gateway.who_serves("dead.test"), "nobody");
    let keys = ["/outcome", "/endedBy", "/deploymentConfig", "/endpoint", "/connectMs"];
    assert_eq!(last(3, &keys), json!(["connect_failed", "gateway", "dead", dead, null]));
    assert!(last(3, &["/error"])[0].as_str().unwrap().contains("refused"));
}
