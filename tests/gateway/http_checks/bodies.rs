//! `expect`: text that the body of a check's answer has to hold.

use serde_json::json;

use super::{Responder, checked, wait_for_error};
use crate::draining::wait_for_state;
use crate::harness::*;

const OK: &str = "HTTP/1.1 200 OK\r\n";
const LACKS: &str = "lack `is ready`";

fn sized(body: &str) -> String {
    format!("{OK}Content-Length: {}\r\n\r\n{body}", body.len())
}

fn chunked(chunks: &[&str]) -> String {
    let framed: String = chunks.iter().map(|chunk| format!("{:X};a=b\r\n{chunk}\r\n", chunk.len())).collect();
    format!("{OK}transfer-encoding: Chunked\r\n\r\n{framed}0\r\n\r\n")
}

#[test]
fn only_the_first_16_kib_of_the_body_count_however_it_is_framed() {
    let responder = Responder::start();
    let address = responder.backend.address;
    let gateway = Gateway::start(checked(address, json!({"protocol": "http", "expect": "is ready"})));
    let fits = "x".repeat(16 * KIB - "is ready".len());
    for (passing, failing) in [
        (sized("it is ready now"), sized("it IS READY")),
        (sized(&format!("{fits}is ready, and more")), sized(&format!("x{fits}is ready"))),
        (chunked(&["it i", "s", " rea", "dy"]), chunked(&["is ", "not ", "ready"])),
        (chunked(&[&fits, "is ready"]), chunked(&[&fits, "xis ready"])),
        // The responder never closes, so this body has no end.
        (format!("{OK}\r\nis ready"), sized("is") + " ready"),
        (
            format!("HTTP/1.1 103 Hints\r\n\r\n{}", sized("is ready")),
            format!("{OK}A: is ready\r\nContent-Length: 0\r\n\r\n"),
        ),
    ] {
        responder.set_answer(&passing);
        wait_for_state(&gateway, address, "healthy");
        responder.set_answer(&failing);
        wait_for_error(&gateway, address, LACKS);
    }
    responder.set_answer(&sized("is ready").replace("200 OK", "503 Busy"));
    wait_for_error(&gateway, address, "answered 503");
}

#[test]
fn a_body_that_ends_with_the_connection_is_read_over_http_and_https() {
    const HEAD: &str = "HTTP/1.0 200 OK\r\n\r\n";
    let plain = Backend::scripted(|peer| {
        peer.try_send(format!("{HEAD}it is up"));
        let _ = peer.stream.shutdown(std::net::Shutdown::Write);
        let _ = std::io::copy(&mut &peer.stream, &mut std::io::sink());
    });
    let secure = tls::backend(tls::Authority::generate().server("other.test"), "it is up");
    for (protocol, address) in [("http", plain.address), ("https", secure.address)] {
        let gateway = Gateway::start(checked(address, json!({"protocol": protocol, "expect": "is up"})));
        wait_for_state(&gateway, address, "healthy");
        // A new `expect` is a new question, so its first result decides.
        let other = json!({"protocol": protocol, "expect": "is ready", "unhealthyThreshold": 1000});
        gateway.reload(checked(address, other));
        wait_for_error(&gateway, address, LACKS);
    }
}

#[test]
fn expect_needs_a_body_and_a_text() {
    for (fields, error) in [
        (json!({"expect": "ok"}), "only an `http` or `https` check"),
        (json!({"protocol": "http", "expect": ""}), "from 1 byte to 16 KiB"),
    ] {
        Folder::with(checked(free_address(), fields)).check().exits(1).says(error);
    }
}
