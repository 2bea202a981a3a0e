//! Odd hellos get through. Unreadable ones reach no backend, not even through `*`.

use std::thread;
use std::time::{Duration, Instant};

use crate::harness::*;

const HOST: &str = "shop.test";

/// A gateway that would send anything it can read to one backend.
struct CatchAll {
    gateway: Gateway,
    backend: Backend,
}

impl CatchAll {
    fn start() -> Self {
        // Longer than the harness waits, so that no refusal can be a timeout in disguise.
        Self::with_hello_timeout("1h")
    }

    fn with_hello_timeout(timeout: &str) -> Self {
        let backend = Backend::manual();
        let gateway = Gateway::start(yaml![
            Manifest::ingress("edge").spec("helloTimeout", timeout),
            site("any", "*", backend.address),
        ]);
        Self { gateway, backend }
    }

    /// Sends each input and keeps the connection open: the gateway must be the one to end it.
    #[track_caller]
    fn refuses(&self, outcome: &str, inputs: &[(&str, Vec<u8>)]) {
        for (count, (what, input)) in (1..).zip(inputs) {
            println!("sending {what}");
            let client = Peer::connect(self.gateway.address);
            client.try_send(input);
            self.gateway.wait_for_outcome(outcome, count);
            client.rest();
            self.backend.assert_not_dialled();
        }
    }
}

/// Checks that each input is routed by its name, and arrives unchanged.
#[track_caller]
fn assert_routed(inputs: &[(&str, Vec<u8>)]) {
    let backend = Backend::manual();
    let gateway = Gateway::start(site("shop", HOST, backend.address));
    for (what, input) in inputs {
        println!("sending {what}");
        let client = Peer::connect(gateway.address);
        thread::scope(|scope| {
            scope.spawn(|| client.send(input));
            backend.accept().expect(input);
        });
    }
}

#[test]
fn other_extensions_are_passed_over() {
    let after = |kind, body: &[u8]| {
        let hello = Hello::nameless().extension(kind, body);
        hello.names(&[HOST.as_bytes()]).bytes()
    };
    assert_routed(&[
        ("an unknown extension", after(0x4242, b"anything")),
        ("GREASE", after(0x1a1a, b"")),
        ("ECH", after(0xfe0d, &noise(200))),
        ("malformed supported_groups", after(10, &[0xff, 0xff, 1])),
        ("malformed supported_versions", after(43, &[9])),
        ("an empty key_share", after(51, b"")),
    ]);
}

#[test]
fn hellos_up_to_the_limits_are_routed() {
    let largest = Hello::to(HOST).padded_to(64 * KIB);
    // Six bytes on the wire for each of the message's.
    let wasteful = Hello::to(HOST).padded_to(128 * KIB / 6);
    assert_routed(&[
        ("64 KiB of message", largest.bytes()),
        ("128 KiB of records", records(&wasteful.message(), 1)),
        ("early data past both limits", [largest.bytes(), noise(256 * KIB)].concat()),
    ]);
}

#[test]
fn a_hello_may_come_a_byte_at_a_time() {
    let CatchAll { gateway, backend } = CatchAll::start();
    let hello = records(&Hello::to(HOST).message(), 20);

    let client = Peer::connect(gateway.address);
    for byte in &hello {
        backend.assert_not_dialled();
        client.send([*byte]);
        thread::sleep(Duration::from_millis(1));
    }

    backend.accept().expect(hello);
}

#[test]
fn a_hello_with_a_fin_right_behind_it_is_served() {
    let CatchAll { gateway, backend } = CatchAll::start();
    let hello = Hello::to(HOST).bytes();

    let client = gateway.process.while_stopped(|| {
        let client = gateway.open(&hello);
        client.fin();
        client
    });

    let server = backend.accept();
    server.expect_rest(hello, End::Fin);
    server.deliver(b"reply", &client);
}

#[test]
fn a_bad_name_is_refused() {
    let named = |name: &[u8]| Hello::to(name).bytes();
    let too_long = ["a".repeat(63).as_str(); 4].join(".") + ".test";
    CatchAll::start().refuses(
        "bad_hello",
        &[
            ("an empty name", named(b"")),
            ("a name over 255 bytes", named(too_long.as_bytes())),
            ("an empty label", named(b"shop..test")),
            ("a leading dot", named(b".shop.test")),
            ("two trailing dots", named(b"shop.test..")),
            ("only a dot", named(b".")),
            ("a space", named(b"sh op.test")),
            ("a NUL", named(b"shop.test\0.other.test")),
            ("a newline", named(b"shop.test\n")),
            ("a DEL", named(b"shop\x7f.test")),
            ("UTF-8", named("bücher.test".as_bytes())),
        ],
    );
}

#[test]
fn an_ambiguous_hello_is_refused() {
    let two_names = Hello::nameless().names(&[b"a.test", b"b.test"]);
    let two_snis = Hello::to("a.test").names(&[b"b.test"]);
    let two_alpns = Hello::to(HOST).alpn(&["h2"]).alpn(&["http/1.1"]);
    CatchAll::start().refuses(
        "bad_hello",
        &[
            ("two names", two_names.bytes()),
            ("two SNI extensions", two_snis.bytes()),
            ("two ALPN extensions", two_alpns.bytes()),
        ],
    );
}

#[test]
fn broken_lengths_are_refused() {
    // Offsets in the message of a `Hello`.
    const TYPE: usize = 0;
    const SESSION_LENGTH: usize = 38;
    const EXTENSIONS_LENGTH: usize = 46;
    let patched = |offset: usize, value| {
        let mut message = Hello::to(HOST).message();
        message[offset] = value;
        records(&message, KIB)
    };
    let sni = |body: &[u8]| Hello::nameless().extension(Hello::SNI, body).bytes();
    let alpn = |body: &[u8]| Hello::to(HOST).extension(Hello::ALPN, body).bytes();
    let ending = |bytes: &[u8]| Hello::to(HOST).raw(bytes).bytes();
    let interrupted = [records(&Hello::to(HOST).message()[..20], KIB), vec![23, 3, 3, 0, 1, 0]];
    CatchAll::start().refuses(
        "bad_hello",
        &[
            ("a ServerHello", patched(TYPE, 2)),
            ("an overlong session id", patched(SESSION_LENGTH, 200)),
            ("overlong extensions", patched(EXTENSIONS_LENGTH, 200)),
            ("bytes after the extensions", patched(EXTENSIONS_LENGTH, 0)),
            ("an overlong extension", ending(&[0x42, 0x42, 0, 9, 1])),
            ("half an extension header", ending(&[0x42, 0x42])),
            ("an overlong name list", sni(&[0, 9, 0, 0, 1, b'a'])),
            ("an overlong name", sni(&[0, 4, 0, 0, 9, b'a'])),
            ("a cut second name", sni(&[0, 6, 0, 0, 1, b'a', 0, 0])),
            ("an overlong ALPN list", alpn(&[0, 9, 2, b'h', b'2'])),
            ("a cut second id", alpn(&[0, 5, 2, b'h', b'2', 8, b'h'])),
            ("application data in the middle", interrupted.concat()),
        ],
    );
}

#[test]
fn a_hello_cut_at_any_offset_is_refused() {
    let CatchAll { gateway, backend } = CatchAll::start();
    let hello = records(&Hello::to(HOST).alpn(&["h2"]).message(), 50);

    for length in 1..hello.len() {
        let client = gateway.open(&hello[..length]);
        client.fin();
        client.rest();
    }

    gateway.wait_for_outcome("bad_hello", hello.len() as u64 - 1);
    backend.assert_not_dialled();
}

#[test]
fn an_oversized_hello_is_refused() {
    let declares_65_kib = vec![22, 3, 1, 0x40, 0, 1, 0x01, 0x04, 0x00];
    let wasteful = records(&Hello::to(HOST).padded_to(24 * KIB).message(), 1);
    CatchAll::start().refuses(
        "hello_too_large",
        &[("only the start of a large message", declares_65_kib), ("144 KiB of records", wasteful)],
    );
}

#[test]
fn other_protocols_are_closed_at_their_first_byte() {
    CatchAll::start().refuses(
        "not_tls",
        &[
            ("one byte of HTTP", b"G".to_vec()),
            ("HTTP", b"GET / HTTP/1.1\r\n\r\n".to_vec()),
            ("SSH", b"SSH-2.0-OpenSSH_9.2\r\n".to_vec()),
            ("a PROXY header", b"PROXY UNKNOWN\r\n".to_vec()),
            ("a NUL", vec![0]),
            ("the first byte of an alert", vec![21]),
        ],
    );
}

#[test]
fn a_probe_that_says_nothing_is_no_bad_hello() {
    let CatchAll { gateway, backend } = CatchAll::start();

    drop(Peer::connect(gateway.address));

    gateway.wait_for_outcome("no_hello", 1);
    backend.assert_not_dialled();
}

#[test]
fn a_silent_client_times_out() {
    let CatchAll { gateway, backend } = CatchAll::with_hello_timeout("200ms");
    let start = Instant::now();

    Peer::connect(gateway.address).expect_hang_up();

    assert!(start.elapsed() >= Duration::from_millis(200));
    gateway.wait_for_outcome("hello_timeout", 1);
    backend.assert_not_dialled();
}

#[test]
fn trickling_does_not_extend_the_deadline() {
    let CatchAll { gateway, backend } = CatchAll::with_hello_timeout("400ms");
    // Ten seconds' worth, with every gap far below the timeout.
    let hello = Hello::to(HOST).padded_to(500).bytes();
    let start = Instant::now();

    let client = Peer::connect(gateway.address);
    let finished = hello.iter().all(|&byte| {
        thread::sleep(Duration::from_millis(20));
        client.try_send([byte])
    });

    assert!(!finished, "the whole hello was taken");
    assert!(start.elapsed() >= Duration::from_millis(400));
    gateway.wait_for_outcome("hello_timeout", 1);
    backend.assert_not_dialled();
}

#[test]
fn the_deadline_ends_with_the_hello() {
    let CatchAll { gateway, backend } = CatchAll::with_hello_timeout("500ms");
    let (client, server) = gateway.link(HOST, &backend);

    // This one began later, so once it has timed out the first one's deadline has passed too.
    gateway.open([22]).expect_hang_up();

    client.deliver(b"still here", &server);
}
