//! No datagrams or frames cause a panic, and a flight reads the same when each of its datagrams comes twice.

#![no_main]

use snigate::internals::{QuicVersion, client_initial, read_flight};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = read_flight([bytes]);
    let _ = read_flight(bytes.chunks(1200));

    // No mutation survives the encryption, so the input also stands for the frames under it.
    let version = if bytes.len().is_multiple_of(2) { QuicVersion::V1 } else { QuicVersion::V2 };
    let seal = |(number, frames)| client_initial(version, b"an id of 11", number, frames).unwrap();
    let datagrams: Vec<_> = (0..8).zip(bytes.split(|&byte| byte == 0xfe)).map(seal).collect();
    let forward = read_flight(datagrams.iter().map(Vec::as_slice));
    let twice = read_flight(datagrams.iter().flat_map(|datagram| [&datagram[..]; 2]));
    assert_eq!(twice, forward);
});
