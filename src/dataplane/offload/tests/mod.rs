//! The ingress program on single packets, through `BPF_PROG_TEST_RUN`. It is attached to nothing.

mod quic;
mod wire;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use aya::programs::{TestRun, TestRunOptions};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use self::wire::{ACK, ETHERNET, FIN, RST, SYN, Segment, TcpOption, too_big};
use super::{Offload, OffloadSettings, OffloadedFlow, kernel};
use crate::dataplane::handover::saved::{SavedAddresses, SavedFlow, SavedSide, SavedStream, SavedTerms};
use crate::sys::task::locked;

const SEEDS: u32 = 2000;
const LOOPBACK: u32 = 1;

#[derive(Debug, PartialEq)]
enum Fate {
    Passed,
    Dropped,
    Sent(Vec<u8>),
}

/// A switched flow, and which of its sides sends.
struct Case {
    flow: OffloadedFlow,
    sender: usize,
    near: SavedSide,
    far: SavedSide,
    rng: StdRng,
}

/// Loads the programs with room for this many flows. The runtime has to outlive their use.
fn unattached(flows: u32) -> (tokio::runtime::Runtime, Arc<Offload>) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let settings = OffloadSettings { interfaces: Vec::new(), flows };
    let offload = Offload::start(&settings, Arc::default(), runtime.handle())
        .unwrap_or_else(|error| panic!("{}", error.cause));
    (runtime, offload)
}

fn for_each_case(check: impl Fn(&mut Case)) {
    let (_runtime, offload) = unattached(SEEDS);
    for seed in 0..SEEDS {
        println!("seed {seed}");
        let mut rng = StdRng::seed_from_u64(seed.into());
        let is_v6 = rng.random();
        let sender = rng.random_range(0..2);
        let sides = [(); 2].map(|()| random_side(&mut rng, is_v6));
        let saved = SavedFlow { sides, first_to_close: None, first_to_break: None, has_ended: false };
        let flow = OffloadedFlow::resume(&offload, &saved).unwrap();
        check(&mut Case { flow, sender, near: sides[sender], far: sides[1 - sender], rng });
    }
}

fn random_side(rng: &mut StdRng, is_v6: bool) -> SavedSide {
    let mut end = || {
        let ip = if is_v6 { IpAddr::from(rng.random::<[u8; 16]>()) } else { rng.random::<[u8; 4]>().into() };
        SocketAddr::new(ip, rng.random())
    };
    let ends = SavedAddresses { remote: end(), local: end() };
    let terms = SavedTerms {
        ifindex: LOOPBACK,
        seq_base: rng.random(),
        ack_base: rng.random(),
        clock_shift: rng.random(),
        own_scale: rng.random_range(0..=14),
        gateway_scale: rng.random_range(0..=14),
    };
    // Some streams are about to pass 4 GiB.
    let sent = (rng.random_range(1..4) << 32) - rng.random_range(0..2000);
    let stream = SavedStream { window: 100_000, sent, acked: sent - 5000, ..SavedStream::default() };
    SavedSide { ends, terms, stream }
}

impl Case {
    fn run(&self, frame: &[u8]) -> Fate {
        let mut out = vec![0; frame.len()];
        let options =
            TestRunOptions { data_in: Some(frame), data_out: Some(&mut out), ..TestRunOptions::new() };
        let mut attached = locked(&self.flow.offload.kernel.hooks.attached);
        let program = kernel::program(&mut attached.object, "snigate_ingress").unwrap();
        match program.test_run(options).unwrap().return_value as i32 {
            -1 if out == frame => Fate::Passed,
            2 => Fate::Dropped,
            7 => Fate::Sent(out),
            other => panic!("the verdict {other} on {frame:02x?}, which is now {out:02x?}"),
        }
    }

    /// The sender's next segment.
    fn segment(&mut self) -> Segment {
        let rng = &mut self.rng;
        let mut options = Vec::new();
        let mut room = 40;
        for _ in 0..rng.random_range(0..8) {
            let option = match rng.random_range(0..4) {
                0 => TcpOption::Nop,
                1 => TcpOption::Timestamps(rng.random(), rng.random()),
                2 => TcpOption::Sack((0..2 * rng.random_range(1..=4)).map(|_| rng.random()).collect()),
                _ => TcpOption::Unknown(rng.random_range(9..=255), rng.random_range(2..=40)),
            };
            if option.bytes().len() <= room {
                room -= option.bytes().len();
                options.push(option);
            }
        }
        Segment {
            from: self.near.ends.remote,
            to: self.near.ends.local,
            class: rng.random::<u8>() & !1,
            hops: rng.random(),
            seq: self.near.terms.seq_base.wrapping_add(self.near.stream.sent as u32),
            ack: self.near.terms.ack_base.wrapping_add(self.far.stream.sent as u32),
            flags: ACK | rng.random::<u8>() & !(FIN | SYN | RST),
            window: rng.random::<u16>() >> rng.random_range(0..16),
            options,
            data: (0..rng.random_range(1..1400)).map(|_| rng.random()).collect(),
        }
    }

    /// What the other end has to get for it.
    fn translated(&self, segment: &Segment) -> Segment {
        let near = self.near.terms;
        let far = self.far.terms;
        let acknowledged = |number: u32| number.wrapping_sub(near.ack_base).wrapping_add(far.seq_base);
        let option = |option: &TcpOption| match *option {
            TcpOption::Timestamps(value, echo) => {
                vec![TcpOption::Timestamps(
                    value.wrapping_add(near.clock_shift),
                    echo.wrapping_sub(far.clock_shift),
                )]
            }
            TcpOption::Sack(ref edges) => {
                vec![TcpOption::Sack(edges.iter().copied().map(acknowledged).collect())]
            }
            _ => vec![TcpOption::Nop; option.bytes().len()],
        };
        let window = u32::from(segment.window) << near.own_scale;
        Segment {
            from: self.far.ends.local,
            to: self.far.ends.remote,
            class: 0,
            hops: 64,
            seq: segment.seq.wrapping_sub(near.seq_base).wrapping_add(far.ack_base),
            ack: acknowledged(segment.ack),
            // Without the two bits of ECN.
            flags: segment.flags & 0x3f,
            window: (window >> far.gateway_scale).min(0xffff) as u16,
            options: segment.options.iter().flat_map(option).collect(),
            data: segment.data.clone(),
        }
    }

    fn counted(&self) -> u64 {
        self.flow.bytes()[self.sender] - self.near.stream.sent
    }
}

#[test]
#[ignore = "needs root"]
fn a_segment_is_rewritten_whatever_its_options_and_is_counted_once() {
    for_each_case(|case| {
        let segment = case.segment();
        for _ in 0..2 {
            let expected = Fate::Sent(case.translated(&segment).frame());
            assert_eq!(case.run(&segment.frame()), expected, "{segment:?}");
            assert_eq!(case.counted(), segment.data.len() as u64);
        }
    });
}

#[test]
#[ignore = "needs root"]
fn stray_segments_are_forwarded_and_change_nothing() {
    for_each_case(|case| {
        let mut segment = case.segment();
        segment.seq = segment.seq.wrapping_add(case.rng.random_range(200_000..u32::MAX - 200_000));
        for flags in [ACK, ACK | RST, ACK | FIN] {
            let segment = Segment { flags, ack: segment.ack.wrapping_add(1 << 20), ..segment.clone() };
            assert_eq!(case.run(&segment.frame()), Fate::Sent(case.translated(&segment).frame()));
        }
        let near_miss = Segment { flags: RST, seq: case.segment().seq.wrapping_add(1), ..segment };
        assert!(matches!(case.run(&near_miss.frame()), Fate::Sent(_)));
        assert_eq!((case.counted(), case.flow.end()), (0, None));
        assert_eq!(case.flow.bytes()[1 - case.sender], case.far.stream.sent);
    });
}

/// An old process may die before it has said how far its flows got. The answers to probes are then all that an idle flow sends.
#[test]
#[ignore = "needs root"]
fn a_count_that_fell_behind_catches_up_once_both_ends_agree() {
    for_each_case(|case| {
        let missed = case.rng.random_range(1..1 << 30);
        let bare = |segment| Segment { flags: ACK, data: Vec::new(), ..segment };
        let claim = bare(case.segment());
        case.run(&Segment { seq: claim.seq.wrapping_add(missed), ..claim }.frame());
        assert_eq!(case.counted(), 0);

        std::mem::swap(&mut case.near, &mut case.far);
        let answer = bare(case.segment());
        std::mem::swap(&mut case.near, &mut case.far);
        case.run(&Segment { ack: answer.ack.wrapping_add(missed), ..answer }.frame());
        assert_eq!(case.counted(), u64::from(missed));
    });
}

#[test]
#[ignore = "needs root"]
fn what_is_not_a_plain_segment_of_a_flow_is_left_as_it_is() {
    for_each_case(|case| {
        let segment = case.segment();
        let frame = segment.frame();
        let changed = |at: usize, byte: u8| [&frame[..at], &[byte], &frame[at + 1..]].concat();
        let mut frames = vec![
            Segment { flags: SYN, ..segment.clone() }.frame(),
            Segment { flags: SYN | ACK, ..segment.clone() }.frame(),
            Segment { from: (segment.from.ip(), !segment.from.port()).into(), ..segment.clone() }.frame(),
            // A VLAN tag, another machine's frame, and one that is cut short.
            [&frame[..12], &[0x81, 0, 0, 5], &frame[12..]].concat(),
            changed(5, 1),
            frame[..frame.len() - 1].to_vec(),
        ];
        frames.extend(match segment.from.ip() {
            // IP options, a first fragment, a later one, and the same addresses mapped into IPv6.
            IpAddr::V4(from) => {
                let IpAddr::V4(to) = segment.to.ip() else { unreachable!() };
                let from = (from.to_ipv6_mapped(), segment.from.port()).into();
                let to = (to.to_ipv6_mapped(), segment.to.port()).into();
                let mapped = Segment { from, to, ..segment.clone() }.frame();
                vec![changed(ETHERNET, 0x46), changed(ETHERNET + 6, 0x20), changed(ETHERNET + 7, 1), mapped]
            }
            IpAddr::V6(_) => [0, 43, 44, 60].map(|extension| changed(ETHERNET + 6, extension)).into(),
        });
        for (number, frame) in frames.iter().enumerate() {
            assert_eq!(case.run(frame), Fate::Passed, "frame {number}");
        }
        assert_eq!(case.counted(), 0);
    });
}

#[test]
#[ignore = "needs root"]
fn malformed_options_and_marks_of_congestion_are_dropped() {
    for_each_case(|case| {
        let segment = case.segment();
        assert_eq!(case.run(&Segment { class: 3, ..segment.clone() }.frame()), Fate::Dropped);
        let mut frame = Segment { options: vec![TcpOption::Timestamps(1, 2)], ..segment.clone() }.frame();
        let length_at = frame.len() - segment.data.len() - 11;
        for length in [0, 1, 13, 255] {
            frame[length_at] = length;
            assert_eq!(case.run(&frame), Fate::Dropped, "{length}");
        }
    });
}

#[test]
#[ignore = "needs root"]
fn too_big_reaches_the_sender_with_its_own_segment_quoted() {
    for_each_case(|case| {
        let mut segment = Segment { class: 0, hops: 64, ..case.segment() };
        segment.seq = segment.seq.wrapping_sub(case.rng.random_range(0..=5000));
        let near = case.near.ends;
        let far = case.far.ends;
        let complaint = |segment| too_big(far.remote.ip(), far.local.ip(), &case.translated(segment).frame());
        let expected = too_big(near.local.ip(), near.remote.ip(), &segment.frame());
        assert_eq!(case.run(&complaint(&segment)), Fate::Sent(expected));

        let never_sent = Segment { seq: segment.seq.wrapping_add(10_000), ..segment.clone() };
        assert_eq!(case.run(&complaint(&never_sent)), Fate::Dropped);
    });
}
