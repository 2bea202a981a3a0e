//! A first flight reads the same however it is cut up, loses no byte, and agrees with rustls.

#![no_main]

#[path = "../../tests/differential/oracle.rs"]
mod oracle;

use snigate::internals::{FirstFlight, Part};

/// The parts read, and then the bytes for the backend, or `None` for a refusal.
type Reading = (Vec<Part>, Option<Vec<u8>>);

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    oracle::compare(bytes);
    for (proxied, postgres) in [(false, false), (false, true), (true, false), (true, true)] {
        let read_in =
            |sizes: &mut dyn Iterator<Item = usize>| read(FirstFlight::new(proxied, postgres), bytes, sizes);
        let whole = read_in(&mut [bytes.len()].into_iter());
        // The input's own end gives the sizes, so that a plain capture is a seed.
        let mut sizes = bytes.iter().rev().map(|byte| 1 + usize::from(byte % 64));
        assert_eq!(read_in(&mut sizes), whole);

        if let (Some(Part::Hello(_)), Some(forwarded)) = (whole.0.last(), &whole.1) {
            assert!(bytes.ends_with(forwarded) && forwarded[0] == 22);
            assert!(proxied || postgres || forwarded == bytes);
        }
    }
});

fn read(mut flight: FirstFlight, mut bytes: &[u8], sizes: &mut dyn Iterator<Item = usize>) -> Reading {
    let mut parts = Vec::new();
    while let Some(size) = sizes.next().filter(|_| !bytes.is_empty()) {
        let piece;
        (piece, bytes) = bytes.split_at(size.min(bytes.len()));
        flight.push(piece);
        while !matches!(parts.last(), Some(Part::Hello(_) | Part::Other(_))) {
            match flight.next_part() {
                Ok(Some(part)) => parts.push(part),
                Ok(None) => break,
                Err(_) => return (parts, None),
            }
        }
    }
    (parts, Some(flight.take_bytes()))
}
