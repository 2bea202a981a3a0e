//! Random writes, stalls, half-closes and resets from both ends of several connections at once.
//!
//! The model: what arrives is a prefix of what was sent, a FIN means all of it, and a reset comes
//! only after one from the other end. A seed fixes the moves, though not the gateway's timing.

use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::harness::*;

const HOST: &str = "shop.test";
const SEEDS: u64 = 40;
const LINKS: usize = 6;
const MOVES: usize = 240;
/// From a keystroke to more than the buffers on the way hold.
const SIZES: [usize; 6] = [2, 300, 9 * KIB, 70 * KIB, 600 * KIB, 6 * MIB];

on_every_path!(what_arrives_is_a_prefix_and_a_clean_end_means_all_of_it);

fn what_arrives_is_a_prefix_and_a_clean_end_means_all_of_it(path: RelayPath) {
    let backend = Backend::manual();
    // One worker, so that all connections share one buffer and one pool of pipes.
    let gateway = Gateway::options().workers(1).relay(path).start(site("shop", HOST, backend.address));
    let mut whole = 0;
    let mut cut_short = 0;

    for seed in 0..SEEDS {
        println!("seed {seed}");
        let rng = &mut StdRng::seed_from_u64(seed);
        let mut links: Vec<[Side; 2]> = (0..LINKS)
            .map(|_| <[Peer; 2]>::from(gateway.link(HOST, &backend)).map(|peer| Side::new(peer, rng)))
            .collect();

        for _ in 0..MOVES / 8 {
            let is_frozen = rng.random_bool(0.1);
            let mut play = || (0..8).for_each(|_| make_move(&mut links, rng, is_frozen));
            // Stopped, the gateway finds several things at once, such as data and a reset.
            if is_frozen { gateway.process.while_stopped(play) } else { play() }
        }

        links.iter_mut().flatten().for_each(Side::fin);
        poll_until("every connection to end", || {
            links.iter_mut().fold(true, |all_ended, [client, server]| {
                client.read(server, usize::MAX);
                server.read(client, usize::MAX);
                all_ended && client.is_done() && server.is_done()
            })
        });
        for [client, server] in &links {
            whole += u64::from([client.saw, server.saw] == [Some(End::Fin); 2]);
            cut_short += u64::from(client.saw.is_some() && client.received < server.sent);
        }
    }

    let made = SEEDS * LINKS as u64;
    gateway.wait_for_metric("snigate_connections_total", &[], made);
    assert!(gateway.metric("snigate_connections_total", &[("outcome", "closed")]) >= whole);
    assert!(whole > made / 4 && cut_short > 0, "the cases were too easy: {whole}, {cut_short}");
}

/// An end that isn't chosen to read is stalling.
fn make_move(links: &mut [[Side; 2]], rng: &mut StdRng, is_frozen: bool) {
    let [client, server] = &mut links[rng.random_range(0..LINKS)];
    let (side, other) = if rng.random() { (client, server) } else { (server, client) };
    let most = *SIZES.choose(rng).unwrap();
    let size = rng.random_range(1..most);
    match rng.random_range(0..100) {
        0..55 => side.write(size),
        55..80 => side.read(other, size),
        80..95 if is_frozen || other.peer.is_none() => {}
        80..95 => poll_until("all that was sent", || {
            side.read(other, usize::MAX);
            side.is_done() || side.received == other.sent
        }),
        95..98 => side.fin(),
        _ => side.peer.take().into_iter().for_each(Peer::reset),
    }
}

/// Unlike [`wait_until`] it doesn't sleep, which would limit a flow to one buffer for each poll.
#[track_caller]
fn poll_until(what: &str, mut condition: impl FnMut() -> bool) {
    let started = std::time::Instant::now();
    while !condition() {
        assert!(started.elapsed() < PATIENCE, "gave up waiting for {what}");
        std::thread::yield_now();
    }
}

struct Side {
    /// `None` once it has reset.
    peer: Option<Peer>,
    /// What it sends, of which the first `sent` bytes have gone.
    stream: &'static [u8],
    sent: usize,
    has_sent_fin: bool,
    received: usize,
    /// A write has been told of a reset, so the next read won't be.
    write_saw_reset: bool,
    saw: Option<End>,
}

impl Side {
    fn new(peer: Peer, rng: &mut StdRng) -> Self {
        peer.stream.set_nonblocking(true).unwrap();
        Self {
            peer: Some(peer),
            stream: &flood()[rng.random_range(0..MIB)..],
            sent: 0,
            has_sent_fin: false,
            received: 0,
            write_saw_reset: false,
            saw: None,
        }
    }

    fn is_done(&self) -> bool {
        self.peer.is_none() || self.saw.is_some()
    }

    fn write(&mut self, size: usize) {
        let Some(peer) = self.peer.as_mut().filter(|_| !self.has_sent_fin) else { return };
        let rest = &self.stream[self.sent..];
        match peer.stream.write(&rest[..size.min(rest.len())]) {
            Ok(count) => self.sent += count,
            Err(error) => self.write_saw_reset |= error.kind() == ErrorKind::ConnectionReset,
        }
    }

    fn fin(&mut self) {
        if let Some(peer) = &self.peer {
            // It fails only after a reset.
            self.has_sent_fin |= peer.stream.shutdown(Shutdown::Write).is_ok();
        }
    }

    /// Reads what is there, up to `most` bytes, and judges it.
    fn read(&mut self, sender: &Self, mut most: usize) {
        let mut buffer = [0; 64 * KIB];
        while let (Some(peer), None, 1..) = (&mut self.peer, self.saw, most) {
            match peer.stream.read(&mut buffer[..most.min(64 * KIB)]) {
                Ok(0) if !self.write_saw_reset => {
                    assert!(sender.has_sent_fin, "a FIN that nobody sent");
                    assert_eq!(self.received, sender.sent, "a cut stream looks whole");
                    self.saw = Some(End::Fin);
                }
                Ok(count @ 1..) => {
                    assert!(self.received + count <= sender.sent, "more bytes than were sent");
                    assert_same(&buffer[..count], &sender.stream[self.received..][..count]);
                    (self.received, most) = (self.received + count, most - count);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                _ => {
                    assert!(sender.peer.is_none(), "a reset that nobody sent");
                    self.saw = Some(End::Reset);
                }
            }
        }
    }
}
