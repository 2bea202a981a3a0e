use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

use super::keys::two_byte_varint;
use super::*;
use crate::protocol::{HelloError, HelloReader};

const RECORD: &[u8] = include_bytes!("../../../tests/hellos/openssl36-tls13.bin");
const MESSAGE: &[u8] = RECORD.split_at(5).1;
const ID: &[u8] = b"12345678";

fn crypto(offset: usize, data: &[u8]) -> Vec<u8> {
    [&[6][..], &(0x8000_0000 | offset as u32).to_be_bytes(), &two_byte_varint(data.len() as u16), data]
        .concat()
}

fn read(version: QuicVersion, payloads: &[Vec<u8>]) -> Result<Option<crate::protocol::Hello>, HelloError> {
    let seal = |(number, frames): (u8, &Vec<u8>)| client_initial(version, ID, number, frames).unwrap();
    read_flight((0..).zip(payloads).map(seal).collect::<Vec<_>>().iter().map(Vec::as_slice))
}

/// Frames that cover the message, with repeats and overlaps, in any order.
fn scatter(rng: &mut StdRng) -> Vec<(usize, Vec<u8>)> {
    let mut parts = Vec::new();
    let mut at = 0;
    while at < MESSAGE.len() {
        let start = at - rng.random_range(0..=at.min(40));
        let end = MESSAGE.len().min(at + rng.random_range(1..300));
        parts.extend(vec![(start, MESSAGE[start..end].to_vec()); rng.random_range(1..3)]);
        at = end;
    }
    parts.shuffle(rng);
    parts
}

fn payloads(parts: &[(usize, Vec<u8>)], rng: &mut StdRng) -> Vec<Vec<u8>> {
    let others: [&[u8]; 4] = [&[], &[0, 0, 1], &[2, 5, 0, 1, 0, 1, 1], &[3, 0, 0, 0, 0, 1, 2, 3]];
    let size = rng.random_range(1..6);
    let mut frame =
        |(at, data): &(usize, Vec<u8>)| [others[rng.random_range(0..4)], &crypto(*at, data)].concat();
    parts.chunks(size).map(|parts| parts.iter().flat_map(&mut frame).collect()).collect()
}

#[test]
fn any_cuts_order_repeats_and_overlaps_give_the_hello_that_tcp_gives() {
    let hello = HelloReader::default().read(RECORD).unwrap();
    assert!(hello.as_ref().is_some_and(|hello| hello.name.is_some()));
    for seed in 0..300 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let version = QuicVersion::ALL[seed as usize % 2];
        let mut parts = scatter(rng);
        assert_eq!(read(version, &payloads(&parts, rng)), Ok(hello.clone()), "seed {seed}");

        let changed = rng.random_range(4..MESSAGE.len());
        parts.insert(0, (changed, vec![!MESSAGE[changed]]));
        parts.insert(1, (changed - 1, MESSAGE[changed - 1..=changed].to_vec()));
        assert!(
            matches!(read(version, &payloads(&parts, rng)), Err(HelloError::Malformed(_))),
            "seed {seed}"
        );

        parts.retain(|(at, data)| !(*at..at + data.len()).contains(&changed));
        assert_eq!(read(version, &payloads(&parts, rng)), Ok(None), "seed {seed}");
    }
}

#[test]
fn bytes_ranges_and_kinds_of_frame_are_bounded() {
    let islands = (0..257).flat_map(|at| crypto(2 * at + 10, b"a")).collect();
    assert!(matches!(read(QuicVersion::V1, &[islands]), Err(HelloError::Malformed(_))));
    assert_eq!(read(QuicVersion::V1, &[crypto(1 << 20, b"a")]), Err(HelloError::TooLarge));
    assert_eq!(read(QuicVersion::V1, &[crypto(0, &[1, 1, 0, 1])]), Err(HelloError::TooLarge));
    let stream_frame = vec![8, 0, 1];
    let endless_ack = [&[2, 0, 0][..], &[0xff; 8]].concat();
    for frames in [stream_frame, endless_ack] {
        assert!(matches!(read(QuicVersion::V1, &[frames]), Err(HelloError::Malformed(_))));
    }
}

#[test]
fn only_a_whole_initial_of_full_size_opens_and_a_tail_is_ignored() {
    let datagram = client_initial(QuicVersion::V1, ID, 0, &crypto(0, MESSAGE)).unwrap();
    assert!(matches!(read_flight([&[&datagram[..], &[0; 50]].concat()[..]]), Ok(Some(_))));
    for at in (0..datagram.len()).step_by(7) {
        let mut damaged = datagram.clone();
        damaged[at] ^= 4;
        assert_eq!((read_flight([&damaged[..]]), read_flight([&datagram[..at]])), (Ok(None), Ok(None)));
    }
}

#[test]
fn an_initial_under_other_keys_spoils_its_whole_datagram() {
    let [own, other] = [ID, b"87654321"].map(|id| client_initial(QuicVersion::V1, id, 0, &[1]).unwrap());
    let mut keys = InitialKeys::new(ConnectionId::new(ID).unwrap());
    assert!(keys.open(&own).is_some() && keys.open(&[own, other].concat()).is_none());
}
