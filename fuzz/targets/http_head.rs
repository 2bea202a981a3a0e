//! A request's head reads the same however it is cut up, loses no byte, and can't shape its redirect.

#![no_main]

use snigate::internals::{FirstFlight, Part};

/// The parts read, and then the bytes for the backend, or `None` for a refusal.
type Reading = (Vec<Part>, Option<Vec<u8>>);

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for proxied in [false, true] {
        let whole = read(FirstFlight::http(proxied), bytes, [bytes.len()].into_iter());
        // The input's own end gives the sizes, so that a plain capture is a seed.
        let sizes = bytes.iter().rev().map(|byte| 1 + usize::from(byte % 16));
        let cut = read(FirstFlight::http(proxied), bytes, sizes);
        assert_eq!(cut, whole);

        if let (Some(Part::Request(request)), Some(forwarded)) = (whole.0.last(), &whole.1) {
            assert!(bytes.ends_with(forwarded) && (proxied || forwarded == bytes));
            for (port, suffix) in [(None, ""), (Some(8443), ":8443")] {
                match &request.host {
                    Some(host) => assert_redirects(&request.redirect(port).unwrap(), host, suffix),
                    None => assert!(request.name.is_none() && request.redirect(port).is_err()),
                }
            }
        }
    }
});

fn read(mut flight: FirstFlight, mut bytes: &[u8], mut sizes: impl Iterator<Item = usize>) -> Reading {
    let mut parts = Vec::new();
    while let Some(size) = sizes.next().filter(|_| !bytes.is_empty()) {
        let piece;
        (piece, bytes) = bytes.split_at(size.min(bytes.len()));
        flight.push(piece);
        while !matches!(parts.last(), Some(Part::Request(_))) {
            match flight.next_part() {
                Ok(Some(part)) => parts.push(part),
                Ok(None) => break,
                Err(_) => return (parts, None),
            }
        }
    }
    (parts, Some(flight.take_bytes()))
}

/// One whole response, whose one Location leads to `host` and nowhere else.
fn assert_redirects(response: &[u8], host: &str, port: &str) {
    let mut headers = [httparse::EMPTY_HEADER; 8];
    let mut parsed = httparse::Response::new(&mut headers);
    let head_len = parsed.parse(response).unwrap().unwrap();
    assert_eq!(parsed.code, Some(308));
    let only = |name: &str| {
        let mut found = parsed.headers.iter().filter(|header| header.name.eq_ignore_ascii_case(name));
        let value = found.next().unwrap().value;
        assert!(found.next().is_none());
        str::from_utf8(value).unwrap()
    };
    assert_eq!(only("content-length").parse(), Ok(response.len() - head_len));

    let location = only("location");
    assert!(location.starts_with(&format!("https://{host}{port}/")), "{location:?}");
    assert!(!location.contains(|c: char| c.is_ascii_control() || c == ' '), "{location:?}");
    assert!(!host.is_empty() && !host.contains(['/', '\\', '@', '?', '#']), "{host:?}");
}
