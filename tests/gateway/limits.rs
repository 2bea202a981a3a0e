//! Each limit gets its refusal, while a cap on memory would end a process that read on.

use std::fs::File;
use std::net::SocketAddr;

use rustix::process::{Resource, getrlimit, setrlimit};

use crate::harness::*;

const HOST: &str = "shop.test";
/// In KiB, of the heap and the stacks together.
const CAP: &str = "-d 131072";

#[track_caller]
fn check_in(folder: &Folder) -> Output {
    run(snigate_under_ulimit(CAP).arg("check").current_dir(folder.path("")))
}

#[track_caller]
fn assert_refused(content: impl AsRef<[u8]>, limit: &str) {
    check_in(&Folder::with(content)).exits(1).reports("main.yaml").says(limit);
}

fn route_with(condition: &str) -> String {
    site("shop", HOST, "127.0.0.1:1").replace("- sniHost:", &format!("- {condition}\n    - sniHost:"))
}

#[test]
fn a_file_over_64_mib() {
    let folder = Folder::with("");
    for size in [64 * MIB + 1, 4000 * MIB] {
        File::create(folder.path(Folder::MAIN)).unwrap().set_len(size as u64).unwrap();
        check_in(&folder).exits(1).reports("main.yaml").says("64 MiB");
    }
    let endless = run(snigate_under_ulimit("-d 262144").args(["check", "--config", "/dev/zero"]));
    endless.exits(1).says("64 MiB");
}

#[test]
fn more_than_200_000_manifests_in_any_form() {
    let many = |each: &str| each.repeat(3_000_000);
    for content in [
        many("--- {}\n"),
        many("{}"),
        many("- {}\n"),
        format!("[{}{{}}]", many("{},")),
        format!("kind: List\nitems:\n{}", many("- {}\n")),
        format!(r#"{{"kind": "List", "items": [{}{{}}]}}"#, many("{},")),
    ] {
        assert_refused(content, "200,000");
    }
    check_in(&Folder::with(format!("kind: Other\ndata: [{}]", "0,".repeat(200_001)))).exits(0);
}

#[test]
fn nesting_deeper_than_64() {
    let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
    let in_manifest = |depth| format!("kind: Other\nspec: {}\n", nested(depth));
    check_in(&Folder::with(in_manifest(63))).exits(0);
    for content in [in_manifest(64), in_manifest(5_000_000), nested(65), nested(5_000_000)] {
        assert_refused(content, "limit of 64");
    }
}

#[test]
fn aliases_that_add_over_a_million_nodes_or_64_mib() {
    let bomb = |seed: &str, levels| {
        let level = |n: usize| format!("l{n}: &l{n} [{}]\n", vec![format!("*l{}", n - 1); 10].join(", "));
        format!("kind: Other\nl0: &l0 [{seed}]\n{}", (1..=levels).map(level).collect::<String>())
    };
    assert_refused(bomb("x", 9), "1,000,000");
    assert_refused(bomb(&"x".repeat(MIB), 3), "64 MiB");
}

#[test]
fn more_than_8_000_000_nodes() {
    // Aliases make the last of them, since an unoptimised build takes its time to read so many.
    let zeros = |count| format!("[{}0]", "0,".repeat(count));
    let json = format!("{{\"kind\": \"Other\", \"spec\": {{\"a\": {}}}}}\n", zeros(100_000));
    let yaml = format!("---\nspec: [&a {}, {}]\n", zeros(9000), ["*a"; 100].join(","));
    assert_refused(json.repeat(72) + &yaml, "8,000,000");
    assert_refused(json.repeat(81), "8,000,000");
}

#[test]
fn a_flood_of_errors_is_cut_short_and_a_flood_of_warnings_hides_no_error() {
    assert_refused(format!("kind: Other\nspec: {{{}}}", "a,".repeat(200_001)), "190000 more errors");

    let folder = Folder::empty();
    (0..100).for_each(|n| folder.write(&format!("config/{n}.yaml"), format!("[{}0]", "0,".repeat(2999))));
    let output = check_in(&folder);
    output.exits(1).prints("300000 errors").reports("99.yaml:1:");
    assert!(output.stderr.starts_with("error: this is not a manifest"));

    let zero_weights = (0..10_001).fold(Rule::host("shop.test"), |rule, _| rule.weighted("shop", 0));
    let route = Manifest::route("shop", [zero_weights.action("maxConnections", 0)]);
    assert_refused(
        yaml![route, Manifest::deployment("shop", ["192.0.2.1"])],
        "`maxConnections` is out of range",
    );
}

#[test]
fn names_and_alpn_ids_do_not_multiply() {
    let list = |prefix: &str| (0..3000).map(|n| format!("{prefix}{n}")).collect::<Vec<_>>().join(",");
    assert_refused(
        route_with(&format!("{{sniHost: [{}], alpn: [{}]}}", list("h"), list("i"))),
        "not allowed",
    );
    let repeated = route_with(&format!("{{sniHost: [{}], alpn: [{}]}}", list("h"), "h2,".repeat(100_000)));
    check_in(&Folder::with(repeated)).exits(0);
    let extra: Vec<_> = (0..33).map(|n| format!("i{n}")).collect();
    assert_refused(Manifest::ingress("edge").spec("extraAlpn", extra).to_string(), "limit of 32");
}

#[test]
fn a_tag_directive_does_not_multiply() {
    for line_end in ["\n", "\u{85}"] {
        let directive =
            format!("%YAML 1.1{line_end}%TAG !e! tag:{}{line_end}---{line_end}", "x".repeat(60_000));
        assert_refused(format!("{directive}[{}]", "!e!a 0,".repeat(20_000)), "%TAG");
    }
}

/// A gateway whose hellos never time out, with room for more sockets than the usual soft limit allows.
fn patient_gateway(backend: &Backend, options: Options) -> Gateway {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    setrlimit(Resource::Nofile, limit).unwrap();
    let ingress = Manifest::ingress("edge").spec("helloTimeout", "1h");
    options.workers(1).ulimit(CAP).start(yaml![ingress, site("shop", HOST, backend.address)])
}

#[test]
fn unfinished_hellos_past_their_budget_lose_the_oldest() {
    // Each is held as it came and as it is joined, so together they are well over the cap.
    const CLIENTS: usize = 1500;
    let backend = Backend::manual();
    let gateway = patient_gateway(&backend, Gateway::options());
    let hello = Hello::to(HOST).padded_to(64 * KIB).bytes();
    let (start, last_byte) = hello.split_at(hello.len() - 1);

    let clients: Vec<_> = (0..CLIENTS).map(|_| gateway.open(start)).collect();

    clients[0].expect_hang_up();
    clients[CLIENTS - 1].send(last_byte);
    backend.accept().expect(&hello);
}

#[test]
fn a_first_flight_without_an_end() {
    let backend = Backend::manual();
    let endless = flood();
    let gateway = patient_gateway(&backend, Gateway::options());
    let largest_declared = [22, 3, 1, 0x40, 0, 1, 0xff, 0xff, 0xff];
    let tiny_records = records(&Hello::to(HOST).padded_to(64 * KIB).message(), 1);
    for (count, start) in [(1, &largest_declared[..]), (2, &tiny_records)] {
        let client = Peer::connect(gateway.address);
        assert!(!(client.try_send(start) && client.try_send(endless)));
        gateway.wait_for_outcome("hello_too_large", count);
    }
}

/// Plays `scenario` with the admin address, and beside it with the challenge listener.
fn on_each_http_listener(scenario: impl Fn(SocketAddr) + Sync) {
    let backend = Backend::manual();
    let challenges = free_address();
    let nowhere = format!("https://{}/dir", free_address());
    let flags = ["--acme-directory", &nowhere, "--acme-listen", &challenges.to_string()];
    let gateway = patient_gateway(&backend, Gateway::options().args(&flags));
    std::thread::scope(|scope| {
        for address in [gateway.admin, challenges] {
            let scenario = &scenario;
            scope.spawn(move || {
                scenario(address);
                assert_eq!(http(address, "GET", "/nothing-here").unwrap().status, 404);
            });
        }
    });
}

#[test]
fn an_http_head_over_16_kib_and_any_body() {
    on_each_http_listener(|address| {
        let client = Peer::connect(address);
        client.send(format!("GET / HTTP/1.1\r\nX: {}", "x".repeat(17 * KIB)));
        client.expect("HTTP/1.1 431");

        let client = Peer::connect(address);
        client.send(format!("POST / HTTP/1.1\r\nContent-Length: {}\r\n\r\n", flood().len()));
        assert!(!client.try_send(flood()));
    });
}

#[test]
fn an_http_head_that_trickles_meets_its_deadline() {
    on_each_http_listener(|address| {
        let client = Peer::connect(address);
        client.send("GET / HTTP/1.1\r\nX: ");
        wait_until("a hang-up", || !client.try_send("x"));
    });
}

#[test]
fn more_than_64_http_connections_lose_the_oldest() {
    on_each_http_listener(|address| {
        let clients: Vec<_> = (0..65).map(|_| Peer::connect(address)).collect();
        clients[0].expect_hang_up();
        // Had the deadline closed the first, it would have closed the second with it.
        clients[1].send("GET /nothing-here HTTP/1.0\r\n\r\n");
        clients[1].expect("HTTP/1.0 404");
    });
}
