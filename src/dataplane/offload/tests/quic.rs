//! The ingress program on single QUIC datagrams, and on batches of them.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use aya::programs::{TestRun, TestRunOptions};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::wire::{self, ETHERNET};
use crate::dataplane::offload::{Offload, QuicEnd, QuicFlow, QuicFlowStatus, kernel};
use crate::protocol::quic::ConnectionId;
use crate::sys::task::locked;
use crate::telemetry::QuicOffloadResult;

const SEEDS: u32 = 300;
const LOOPBACK: u32 = 1;
const UDP: u8 = 17;
const CLIENT: usize = 0;
/// Where `__sk_buff` has `gso_size`.
const GSO_SIZE_AT: usize = 176;

#[derive(Debug, PartialEq)]
enum Fate {
    Relayed,
    Sent(Vec<u8>),
}

#[derive(Clone)]
struct Packet {
    from: SocketAddr,
    to: SocketAddr,
    class: u8,
    hops: u8,
    /// With more than one, this is a batch.
    datagrams: Vec<Vec<u8>>,
}

/// A flow whose two ends the programs have seen, and which of them sends.
struct Case {
    offload: Arc<Offload>,
    flow: QuicFlow,
    ends: [QuicEnd; 2],
    ids: Vec<ConnectionId>,
    sender: usize,
    rng: StdRng,
}

fn for_each_case(check: impl Fn(Case)) {
    let (_runtime, offload) = super::unattached(2 * SEEDS);
    for seed in 0..SEEDS {
        println!("seed {seed}");
        let mut rng = StdRng::seed_from_u64(seed.into());
        let is_v6 = rng.random();
        let ends = [(); 2].map(|()| random_end(&mut rng, is_v6));
        let id_len = rng.random_range(0..=ConnectionId::MAX);
        let ids = Vec::from_iter((0..rng.random_range(1..=3)).map(|_| random_id(&mut rng, id_len)));
        let flow = offload.quic.open(ends, &ids, || true).unwrap();
        for side in &flow.shared().sides {
            side.ifindex.store(LOOPBACK, Relaxed);
            side.arrives_by.store(LOOPBACK, Relaxed);
        }
        check(Case { offload: offload.clone(), flow, ends, ids, sender: rng.random_range(0..2), rng });
    }
}

fn random_end(rng: &mut StdRng, is_v6: bool) -> QuicEnd {
    let mut address = || {
        let ip = if is_v6 { IpAddr::from(rng.random::<[u8; 16]>()) } else { rng.random::<[u8; 4]>().into() };
        SocketAddr::new(ip, rng.random())
    };
    QuicEnd { remote: address(), local: address(), socket: 1 }
}

fn random_id(rng: &mut StdRng, len: usize) -> ConnectionId {
    ConnectionId::new(&rng.random::<[u8; ConnectionId::MAX]>()[..len]).unwrap()
}

fn run_frame(offload: &Offload, frame: &[u8], gso_size: usize) -> Fate {
    let mut out = vec![0; frame.len()];
    let context = [&[0; GSO_SIZE_AT][..], &(gso_size as u32).to_ne_bytes()].concat();
    let options = TestRunOptions {
        data_in: Some(frame),
        data_out: Some(&mut out),
        ctx_in: Some(&context),
        ..TestRunOptions::new()
    };
    let mut attached = locked(&offload.kernel.hooks.attached);
    let program = kernel::program(&mut attached.object, "snigate_ingress").unwrap();
    match program.test_run(options).unwrap().return_value as i32 {
        -1 if out == frame => Fate::Relayed,
        7 => Fate::Sent(out),
        other => panic!("the verdict {other} on {frame:02x?}, which is now {out:02x?}"),
    }
}

impl Packet {
    fn checksum_at(&self) -> usize {
        ETHERNET + if self.from.is_ipv4() { 20 } else { 40 } + 6
    }

    fn len(&self) -> usize {
        self.datagrams.iter().map(Vec::len).sum()
    }

    fn frame(&self) -> Vec<u8> {
        let header = [self.from.port(), self.to.port(), 8 + self.len() as u16, 0].map(u16::to_be_bytes);
        let body = [header.as_flattened(), &self.datagrams.concat()].concat();
        let mut frame = wire::frame(self.from.ip(), self.to.ip(), [self.class, self.hops, UDP], body, 6);
        // In UDP a zero means that there is no checksum.
        let checksum = &mut frame[self.checksum_at()..][..2];
        if checksum == [0, 0] {
            checksum.fill(0xff);
        }
        frame
    }

    fn run(&self, offload: &Offload) -> Fate {
        run_frame(offload, &self.frame(), if self.datagrams.len() > 1 { self.datagrams[0].len() } else { 0 })
    }
}

impl Case {
    fn datagram(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = Vec::from_iter((0..len).map(|_| self.rng.random::<u8>()));
        bytes[0] &= 0x7f;
        if self.sender == CLIENT {
            let id = self.ids[self.rng.random_range(0..self.ids.len())];
            bytes[1..=id.len()].copy_from_slice(&id);
        }
        bytes
    }

    /// A test run takes less than a page, so the datagrams of a long batch are small.
    fn packet(&mut self, count: usize) -> Packet {
        let least = 1 + self.ids[0].len();
        let size = self.rng.random_range(least..=(3000 / count).min(1400));
        let last = self.rng.random_range(least..=size);
        let QuicEnd { remote: from, local: to, .. } = self.ends[self.sender];
        let datagrams = (1..=count).map(|at| self.datagram(if at == count { last } else { size })).collect();
        Packet { from, to, class: self.rng.random(), hops: self.rng.random(), datagrams }
    }

    /// What the other end has to get for it.
    fn translated(&self, packet: &Packet) -> Packet {
        let QuicEnd { remote: to, local: from, .. } = self.ends[1 - self.sender];
        Packet { from, to, class: packet.class & 3, hops: 64, ..packet.clone() }
    }

    #[track_caller]
    fn assert_forwarded(&self, packet: &Packet) {
        assert_eq!(packet.run(&self.offload), Fate::Sent(self.translated(packet).frame()));
        let mut bytes = [0; 2];
        bytes[self.sender] = packet.len() as u64;
        assert_eq!(self.flow.take_bytes(), bytes);
        assert_eq!(self.flow.take_times().map(|time| time.is_some()), bytes.map(|bytes| bytes > 0));
    }

    #[track_caller]
    fn assert_relayed(&self, packet: &Packet) {
        assert_eq!(packet.run(&self.offload), Fate::Relayed);
        assert_eq!(self.flow.take_bytes(), [0; 2]);
        assert_eq!(self.flow.take_times(), [None; 2]);
    }
}

#[test]
#[ignore = "needs root"]
fn short_headers_are_readdressed_and_counted_with_their_ecn_bits() {
    for_each_case(|mut case| {
        for count in [1, 2, case.rng.random_range(3..128), 128] {
            let packet = case.packet(count);
            case.assert_forwarded(&packet);
        }
    });
}

#[test]
#[ignore = "needs root"]
fn one_long_header_or_unknown_id_leaves_its_whole_batch_to_the_relay() {
    for_each_case(|mut case| {
        for count in [1, 2, case.rng.random_range(3..=128)] {
            let packet = case.packet(count);
            let at = case.rng.random_range(0..count);
            let mut long = packet.clone();
            long.datagrams[at][0] |= 0x80;
            case.assert_relayed(&long);

            let id_len = case.ids[0].len();
            if case.sender != CLIENT || id_len < 2 {
                continue;
            }
            let mut cut_short = packet.clone();
            cut_short.datagrams[count - 1].truncate(id_len);
            case.assert_relayed(&cut_short);
            let mut strange = packet;
            strange.datagrams[at][case.rng.random_range(1..=id_len)] ^= 1 << case.rng.random_range(0..8);
            case.assert_relayed(&strange);
        }
        let too_many = case.packet(129);
        case.assert_relayed(&too_many);
        case.assert_relayed(&Packet { datagrams: Vec::new(), ..too_many });
    });
}

#[test]
#[ignore = "needs root"]
fn new_ids_take_the_place_of_the_old() {
    for_each_case(|mut case| {
        case.sender = CLIENT;
        let old = case.packet(1);
        let id_len = case.ids[0].len();
        case.ids = vec![random_id(&mut case.rng, id_len)];
        case.flow.set_ids(&case.ids);
        let new = case.packet(1);
        case.assert_forwarded(&new);
        if !old.datagrams[0][1..].starts_with(&case.ids[0]) {
            case.assert_relayed(&old);
        }
    });
}

#[test]
#[ignore = "needs root"]
fn a_checksum_is_absent_only_if_it_came_so_over_ipv4() {
    for_each_case(|mut case| {
        let mut packet = case.packet(1);
        let at = packet.checksum_at();
        // Two more bytes make the checksum on the way out come to zero.
        let even = packet.len().next_multiple_of(2);
        packet.datagrams[0].resize(even + 2, 0);
        let checksum = case.translated(&packet).frame()[at..][..2].to_vec();
        packet.datagrams[0][even..].copy_from_slice(&checksum);
        assert_eq!(case.translated(&packet).frame()[at..][..2], [0xff; 2]);
        case.assert_forwarded(&packet);

        let [absent, translated] = [packet.frame(), case.translated(&packet).frame()].map(|mut frame| {
            frame[at..][..2].fill(0);
            frame
        });
        let expected = if packet.from.is_ipv4() { Fate::Sent(translated) } else { Fate::Relayed };
        assert_eq!(run_frame(&case.offload, &absent, 0), expected);
    });
}

#[test]
#[ignore = "needs root"]
fn df_is_set_and_fragments_and_broken_headers_are_left_to_the_kernel() {
    for_each_case(|mut case| {
        let packet = case.packet(1);
        let mut wrong_len = packet.frame();
        wrong_len[packet.checksum_at() - 1] ^= 1;
        assert_eq!(run_frame(&case.offload, &wrong_len, 0), Fate::Relayed);
        if packet.from.is_ipv6() {
            return;
        }
        // The id makes up for the flags, so the header's checksum stays right.
        let with_flags = |frame: Vec<u8>, id: u8, flags: u8| {
            [&frame[..ETHERNET + 4], &[id, 7, flags], &frame[ETHERNET + 7..]].concat()
        };
        let Fate::Sent(sent) = run_frame(&case.offload, &with_flags(packet.frame(), 0x40, 0), 0) else {
            panic!("a datagram without DF was relayed")
        };
        assert_eq!(sent[ETHERNET + 6], 0x40);
        let fragment = with_flags(packet.frame(), 0x20, 0x20);
        let wrong_checksum = with_flags(packet.frame(), 1, 0x40);
        for frame in [fragment, wrong_checksum] {
            assert_eq!(run_frame(&case.offload, &frame, 0), Fate::Relayed);
        }
    });
}

#[test]
#[ignore = "needs root"]
fn nothing_is_forwarded_unless_both_ends_have_been_seen_on_their_interfaces() {
    const GONE: u32 = i32::MAX as u32;
    for_each_case(|mut case| {
        let packet = case.packet(1);
        // Each end's interfaces, out and in.
        for (near, far) in [
            ([0, 0], [LOOPBACK; 2]),
            ([GONE; 2], [LOOPBACK; 2]),
            ([LOOPBACK; 2], [0, LOOPBACK]),
            ([LOOPBACK; 2], [LOOPBACK, GONE]),
            ([LOOPBACK; 2], [GONE; 2]),
        ] {
            for (side, [out, back]) in [(case.sender, near), (1 - case.sender, far)] {
                case.flow.shared().sides[side].ifindex.store(out, Relaxed);
                case.flow.shared().sides[side].arrives_by.store(back, Relaxed);
            }
            case.assert_relayed(&packet);
        }
    });
}

#[test]
#[ignore = "needs root"]
fn a_flow_that_is_shared_or_closed_takes_nothing_more() {
    for_each_case(|mut case| {
        let packet = case.packet(1);
        let table = case.offload.quic.clone();
        let mut elsewhere = packet.clone();
        elsewhere.from.set_port(packet.from.port() ^ 1);
        case.assert_relayed(&elsewhere);
        // A second flow with one of the tuples is refused, and takes nothing from the first.
        let stranger = random_end(&mut case.rng, packet.from.is_ipv6());
        let clash = table.open([stranger, case.ends[1]], &case.ids, || true);
        assert_eq!(clash.err(), Some(QuicOffloadResult::Full));
        assert!(matches!(packet.run(&case.offload), Fate::Sent(_)));

        table.note_shared(case.ends[CLIENT].remote, case.ends[CLIENT].local);
        assert_eq!(case.flow.status(), QuicFlowStatus::Shared);
        assert_eq!(packet.run(&case.offload), Fate::Relayed);
        assert_eq!(case.flow.close()[case.sender], packet.len() as u64);
        assert_eq!(packet.run(&case.offload), Fate::Relayed);
        assert_eq!(table.in_use(), 0);
    });
}
