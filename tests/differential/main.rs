//! Whenever rustls accepts a hello, we read the same SNI and ALPN, or differ as the manual says.

mod oracle;

use std::collections::BTreeMap;

use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};

use self::oracle::{Comparison, compare};

const SNI: u16 = 0;
const ALPN: u16 = 16;
const PADDING: u16 = 21;
const NAMES: [&[u8]; 12] = [
    b"a.test",
    b"A.Test.",
    b"_x.a-b.test",
    b"xn--bcher-kva.test",
    b"a",
    b"192.0.2.1",
    b"::1",
    b"a..test",
    b"a test",
    b"a.test\0",
    b"*.test",
    b"",
];
const IDS: [&[u8]; 5] = [b"h2", b"http/1.1", b"\xff\0", &[b'x'; 255], b""];

#[test]
fn mutated_captures_read_as_rustls_reads_them() {
    let captures = captures();
    let mut seen = BTreeMap::new();
    for seed in 0..30_000 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let mut capture = captures.choose(rng).unwrap().clone();
        (0..rng.random_range(0..3)).for_each(|_| capture.mutate(rng));
        let mut bytes = capture.records(*[7, 100, 16_384, 16_384].choose(rng).unwrap());
        if rng.random_bool(0.3) {
            let at = rng.random_range(0..bytes.len());
            bytes[at] ^= 1 << rng.random_range(0..8);
        }
        *seen.entry(compare(&bytes)).or_insert(0) += 1;
    }

    println!("{seen:?}");
    assert!(seen[&Comparison::Same] > 10_000 && seen[&Comparison::RustlsRefuses] > 1000);
    assert!(seen[&Comparison::WeRefuse] < seen[&Comparison::Same] / 100);
}

#[test]
fn each_stated_difference_is_real() {
    let plain = Capture::parse(include_bytes!("../hellos/openssl30-default.bin")).unwrap();
    let with = |kind, content: &[u8]| {
        let mut capture = plain.clone();
        capture.replace(kind, content.into());
        capture
    };
    let as_dtls = |mut bytes: Vec<u8>, record: usize| {
        bytes[record + 1..][..2].copy_from_slice(&[0xfe, 0xfd]);
        bytes
    };
    assert_eq!(compare(&plain.records(100)), Comparison::Same);
    assert_eq!(compare(&with(SNI, b"\0\x06\0\0\x03::1").records(100)), Comparison::AddressAsName);
    for bytes in [
        with(SNI, b"\0\x08\0\0\x01a\x01\0\x01b").records(100),
        as_dtls(plain.records(100), 0),
        as_dtls(plain.records(100), 105),
        with(PADDING, &[0; 17_000]).records(18_000),
    ] {
        assert_eq!(compare(&bytes), Comparison::WeRefuse);
    }
}

/// A ClientHello, taken apart far enough to change its extensions and keep its lengths right.
#[derive(Clone)]
struct Capture {
    before_extensions: Vec<u8>,
    extensions: Vec<(u16, Vec<u8>)>,
}

/// Those that are one record with extensions.
fn captures() -> Vec<Capture> {
    let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/hellos")).unwrap();
    let mut paths: Vec<_> = folder.map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths.iter().filter_map(|path| Capture::parse(&std::fs::read(path).unwrap())).collect()
}

impl Capture {
    fn parse(bytes: &[u8]) -> Option<Self> {
        let mut record = take(&mut bytes.strip_prefix(&[22, 3])?.get(1..)?, 2)?.get(1..)?;
        let body = take(&mut record, 3)?;
        // After the version and the random come the session, the ciphers and the compressions.
        let mut rest = body.get(34..)?;
        [1, 2, 1].into_iter().try_for_each(|width| take(&mut rest, width).map(drop))?;
        let before_extensions = body[..body.len() - rest.len()].to_vec();

        let mut block = take(&mut rest, 2)?;
        let mut extensions = Vec::new();
        while let Some((kind, rest)) = block.split_first_chunk() {
            block = rest;
            extensions.push((u16::from_be_bytes(*kind), take(&mut block, 2)?.to_vec()));
        }
        Some(Self { before_extensions, extensions })
    }

    fn mutate(&mut self, rng: &mut StdRng) {
        let at = rng.random_range(0..self.extensions.len());
        match rng.random_range(0..8) {
            0 | 1 => {
                let count = *[1, 1, 1, 1, 0, 2].choose(rng).unwrap();
                let names: Vec<_> = (0..count)
                    .map(|_| [vec![rng.random_ratio(1, 8).into()], prefixed(2, NAMES.choose(rng).unwrap())])
                    .flat_map(|entry| entry.concat())
                    .collect();
                self.replace(SNI, prefixed(2, &names));
            }
            2 => {
                let count = rng.random_range(0..4);
                let ids: Vec<_> = (0..count).flat_map(|_| prefixed(1, IDS.choose(rng).unwrap())).collect();
                self.replace(ALPN, prefixed(2, &ids));
            }
            3 => self.extensions.shuffle(rng),
            4 => self.extensions.insert(0, self.extensions[at].clone()),
            5 => self.extensions.insert(at, (rng.random(), vec![rng.random(); rng.random_range(0..9)])),
            6 => self.extensions[at].1.push(rng.random()),
            _ => drop(self.extensions[at].1.pop()),
        }
    }

    fn replace(&mut self, kind: u16, content: Vec<u8>) {
        self.extensions.retain(|(known, _)| *known != kind);
        self.extensions.insert(0, (kind, content));
    }

    /// In records that carry `size` bytes each.
    fn records(&self, size: usize) -> Vec<u8> {
        let extensions = self.extensions.iter();
        let block = extensions.flat_map(|(kind, content)| [kind.to_be_bytes().into(), prefixed(2, content)]);
        let body = [&self.before_extensions[..], &prefixed(2, &block.collect::<Vec<_>>().concat())].concat();
        let message = [vec![1], prefixed(3, &body)].concat();
        message
            .chunks(size)
            .flat_map(|chunk| [vec![22, 3, 1], prefixed(2, chunk)])
            .collect::<Vec<_>>()
            .concat()
    }
}

/// Takes a length of `width` bytes off the front, and then that many bytes.
fn take<'a>(bytes: &mut &'a [u8], width: usize) -> Option<&'a [u8]> {
    let length = bytes.split_off(..width)?.iter().fold(0, |length, &byte| length << 8 | usize::from(byte));
    bytes.split_off(..length)
}

fn prefixed(width: usize, content: &[u8]) -> Vec<u8> {
    [&(content.len() as u32).to_be_bytes()[4 - width..], content].concat()
}
