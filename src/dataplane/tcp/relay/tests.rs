//! Which bytes move at once, and which wait for a turn. The test plays the worker, and sets the time.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use super::*;
use crate::dataplane::tcp::context::{BUFFER_SIZE, Scratch};

struct RelayFixture {
    relay: Relay,
    /// The relay's sockets to the client and the backend, and their far ends.
    peers: [RelaySocket; 2],
    ends: [UnixStream; 2],
    scratch: Scratch,
    now: Instant,
}

const CLIENT: usize = 0;
const BACKEND: usize = 1;

impl RelayFixture {
    fn after_an_upload_of_1_mib(pipes: usize) -> Self {
        let [(client, far_client), (backend, far_backend)] = [(); 2].map(|()| {
            let (near, far) = UnixStream::pair().unwrap();
            near.set_nonblocking(true).unwrap();
            let [near, far] = [near, far].map(socket2::Socket::from);
            for socket in [&near, &far] {
                socket.set_send_buffer_size(4 * BUFFER_SIZE).unwrap();
            }
            (RelaySocket::new(near), UnixStream::from(far))
        });
        let now = Instant::now() + Duration::from_secs(3600);
        let mut fixture = Self {
            relay: Relay::new(Bytes::new(), 0, IdleClock::new(Duration::ZERO, now), now),
            peers: [client, backend],
            ends: [far_client, far_backend],
            scratch: Scratch::new(pipes),
            now,
        };
        for _ in 0..(1 << 20) / BUFFER_SIZE {
            assert_eq!(fixture.send(CLIENT, BUFFER_SIZE, Cause::Turn), (BUFFER_SIZE, Next::Wait));
        }
        fixture
    }

    /// Sends `len` bytes and pumps once. Gives how many bytes reached the other end.
    fn send(&mut self, from: usize, len: usize, cause: Cause) -> (usize, Next) {
        self.ends[from].write_all(&vec![0; len]).unwrap();
        self.peers[from].state.on_ready(Readiness { readable: true, ..Readiness::default() });
        let [client, backend] = &mut self.peers;
        let before = self.relay.delivered()[from];
        let mut cx = TcpContext { scratch: &mut self.scratch, cause, now: self.now };
        let next = self.relay.run(client, backend, &mut cx);
        let moved = (self.relay.delivered()[from] - before) as usize;
        self.ends[1 - from].read_exact(&mut vec![0; moved]).unwrap();
        (moved, next.unwrap())
    }
}

#[test]
fn an_upload_waits_for_its_turn_and_a_push_beside_it_does_not() {
    for pipes in [0, 2] {
        let mut fixture = RelayFixture::after_an_upload_of_1_mib(pipes);
        assert_eq!(fixture.send(BACKEND, 50, Cause::Event), (50, Next::Wait));
        assert_eq!(fixture.send(CLIENT, BUFFER_SIZE, Cause::Event), (0, Next::Yield));
        assert_eq!(fixture.send(BACKEND, 50, Cause::Event), (50, Next::Yield));
        assert_eq!(fixture.send(CLIENT, 0, Cause::Turn), (BUFFER_SIZE, Next::Wait));
    }
}

#[test]
fn a_message_after_an_upload_has_ended_moves_at_once() {
    for pipes in [0, 2] {
        let mut fixture = RelayFixture::after_an_upload_of_1_mib(pipes);
        fixture.now += Duration::from_millis(100);
        assert_eq!(fixture.send(CLIENT, 50, Cause::Event), (50, Next::Wait));
    }
}
