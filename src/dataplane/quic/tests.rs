//! A session's state, played without a socket.

use std::time::{Duration, Instant};

use serde::Deserialize;
use serde_json::{Value, json};

use super::SavedSession;
use super::handshake::{HandshakeStage, HelloProgress};
use super::ports::FourTuple;
use super::state::{ClientPath, DatagramFate, SessionPhase, SessionState, SessionTimeouts};
use crate::protocol::HelloError;
use crate::protocol::quic::{InitialKeys, QuicVersion, client_initial, packets};
use crate::sys::udp::Datagram;
use crate::telemetry::{Dropped, Outcome};

type Machine = SessionState<(), ()>;

const HELLO: &[u8] = include_bytes!("../../../tests/hellos/openssl36-tls13.bin").split_at(5).1;
const FIRST_ID: &[u8] = b"opening!";
const SHORT: &[u8] = b"\x40backend1 and some data";
const ZERO_RTT: u8 = 0xd0;
const HANDSHAKE: u8 = 0xe0;
const RETRY: u8 = 0xf0;
const SECOND: Duration = Duration::from_secs(1);

fn initial(id: &[u8], offset: u8, data: &[u8]) -> Vec<u8> {
    let frame = [&[6, offset][..], &(0x4000 | data.len() as u16).to_be_bytes(), data].concat();
    client_initial(QuicVersion::V1, id, 0, &frame).unwrap()
}

fn long(first: u8, destination: &[u8], source: &[u8]) -> Vec<u8> {
    [&[first, 0, 0, 0, 1, 8], destination, &[8], source, &[0]].concat()
}

fn datagram(bytes: &[u8]) -> Datagram<'_> {
    Datagram { bytes, ecn: 0 }
}

fn path(port: u16, now: Instant) -> ClientPath<()> {
    let tuple = FourTuple { client: ([127, 0, 0, 1], port).into(), server: ([127, 0, 0, 1], 443).into() };
    ClientPath::new(tuple, (), now)
}

fn timeouts(accepted: Instant) -> SessionTimeouts {
    SessionTimeouts { accepted, hello: 10 * SECOND, idle: 120 * SECOND }
}

fn send_initial(state: &mut Machine, bytes: &[u8]) -> Result<(DatagramFate, HelloProgress), HelloError> {
    let frames = state.decrypt(&packets(bytes).next().unwrap(), bytes).unwrap();
    assert!(state.add_frames(&frames)?);
    let disposition = state.on_client_datagram(datagram(bytes))?;
    let SessionPhase::Handshaking(handshake) = &mut state.phase else { panic!("no handshake") };
    Ok((disposition, handshake.read_hello()?))
}

fn reading(now: Instant) -> Machine {
    let bytes = initial(FIRST_ID, 0, &HELLO[..20]);
    let header = packets(&bytes).next().unwrap();
    let mut state = Machine::new(path(1, now), &header, InitialKeys::new(header.destination));
    assert!(matches!(send_initial(&mut state, &bytes), Ok((DatagramFate::Hold, HelloProgress::Unchanged))));
    state
}

fn dialing(now: Instant) -> Machine {
    let mut state = reading(now);
    let progress = send_initial(&mut state, &initial(FIRST_ID, 20, &HELLO[20..]));
    let Ok((DatagramFate::Hold, HelloProgress::Route(hello))) = progress else { panic!("no hello") };
    let SessionPhase::Handshaking(handshake) = &mut state.phase else { panic!("no handshake") };
    handshake.start_dial(hello, Box::new(()));
    state
}

fn answered(first: u8, id: &[u8], now: Instant) -> Machine {
    let mut state = dialing(now);
    assert!(state.on_backend_datagrams(&[datagram(&long(first, b"a client", id))]).is_some());
    state
}

fn confirmed(now: Instant) -> Machine {
    let mut state = answered(HANDSHAKE, b"backend1", now);
    assert!(state.confirmed_by(SHORT).is_some() && state.confirm(0));
    state
}

fn stage<S>(state: &SessionState<(), S>) -> &'static str {
    match state.handshake().map(|handshake| &handshake.stage) {
        Some(HandshakeStage::Reading { .. }) => "reading",
        Some(HandshakeStage::Dialing { .. }) => "dialing",
        Some(HandshakeStage::Forwarding { .. }) => "forwarding",
        Some(HandshakeStage::Rereading { .. }) => "rereading",
        None => "established",
    }
}

#[test]
fn a_dial_keeps_what_fits_for_the_next_endpoint() {
    let mut state = dialing(Instant::now());
    let again = initial(FIRST_ID, 0, &HELLO[..20]);
    assert_eq!(state.on_client_datagram(datagram(&again)), Ok(DatagramFate::Dial));
    assert_eq!(state.dialing().unwrap().1.datagrams().len(), 3);
    assert!((0..128).all(|_| state.on_client_datagram(datagram(&again)) == Ok(DatagramFate::Dial)));
    assert!(state.dialing().unwrap().1.bytes() <= 128 * 1024);
    let early = [again.clone(), long(ZERO_RTT, FIRST_ID, b"a client")].concat();
    assert_eq!(state.on_client_datagram(datagram(&early)), Ok(DatagramFate::Drop(Dropped::Overflow)));
    assert!(state.on_backend_datagrams(&[]).is_none() && state.dial().is_some());

    let mut state = reading(Instant::now());
    let error = (0..128).find_map(|_| state.on_client_datagram(datagram(&again)).err());
    assert_eq!(error, Some(HelloError::TooLarge));
}

#[test]
fn only_a_client_that_has_heard_the_backend_gets_past_the_initials() {
    let now = Instant::now();
    let mut state = answered(HANDSHAKE, FIRST_ID, now);
    assert!(state.confirmed_by(&initial(FIRST_ID, 0, b"")).is_none() && state.confirmed_by(SHORT).is_none());
    assert_eq!(state.on_client_datagram(datagram(SHORT)), Ok(DatagramFate::Drop(Dropped::UnknownId)));
    assert!(state.confirmed_by(&long(HANDSHAKE, FIRST_ID, b"a client")).is_some());

    let mut state = confirmed(now);
    assert!(state.confirmed_by(SHORT).is_none(), "permits are taken once");
    assert_eq!(state.on_client_datagram(datagram(SHORT)), Ok(DatagramFate::Forward));
    assert_eq!(stage(&state), "established");
}

#[test]
fn after_a_retry_datagrams_wait_until_the_hello_is_the_same() {
    let retried = || {
        let mut state = answered(RETRY, b"retry id", Instant::now());
        let progress = send_initial(&mut state, &initial(b"retry id", 0, &HELLO[..20]));
        assert!(matches!(progress, Ok((DatagramFate::Hold, HelloProgress::Unchanged))));
        assert_eq!(stage(&state), "rereading");
        state
    };
    let mut state = retried();
    let progress = send_initial(&mut state, &initial(b"retry id", 20, &HELLO[20..]));
    assert!(matches!(progress, Ok((_, HelloProgress::Release(held))) if held.0.len() == 2));

    let name = state.handshake().unwrap().hello().unwrap().name.as_ref().unwrap().as_str().as_bytes();
    let mut other = HELLO.to_vec();
    other[HELLO.windows(name.len()).position(|bytes| bytes == name).unwrap()] = b'0';
    let progress = send_initial(&mut retried(), &initial(b"retry id", 20, &other[20..]));
    assert!(matches!(progress, Err(HelloError::Malformed(_))));
}

#[test]
fn another_version_is_another_connection_unless_the_backend_has_taken_this_one() {
    let bytes = client_initial(QuicVersion::V2, FIRST_ID, 1, &[1]).unwrap();
    let is_its_own = |mut state: Machine| state.decrypt(&packets(&bytes).next().unwrap(), &bytes).is_some();
    let now = Instant::now();
    assert_eq!(
        [reading(now), dialing(now), answered(HANDSHAKE, b"backend1", now)].map(is_its_own),
        [false, false, true]
    );
}

#[test]
fn each_stage_meets_its_deadline_in_its_own_way() {
    let now = Instant::now();
    let outcome = |state: &mut Machine, after: u32| {
        assert_eq!(state.deadline(timeouts(now)), now + after * SECOND);
        assert!(state.on_deadline(timeouts(now), now + (after - 1) * SECOND).is_ok());
        let end = state.on_deadline(timeouts(now), now + after * SECOND).err()?;
        Some((end.ending.outcome, end.code.is_some()))
    };
    assert_eq!(outcome(&mut reading(now), 10), Some((Outcome::HelloTimeout, false)));
    assert_eq!(outcome(&mut dialing(now), 10), Some((Outcome::ConnectFailed, true)));
    assert_eq!(outcome(&mut answered(HANDSHAKE, b"backend1", now), 10), Some((Outcome::HelloTimeout, false)));
    let mut state = confirmed(now);
    assert_eq!(outcome(&mut state, 10), None);
    state.paths.push(path(2, now + SECOND));
    assert_eq!(outcome(&mut state, 11), None);
    assert_eq!(outcome(&mut state, 120), Some((Outcome::IdleTimeout, false)));
}

#[test]
fn a_new_path_has_a_budget_until_the_client_has_moved_there() {
    let now = Instant::now();
    let mut state = confirmed(now);
    state.paths.extend([path(2, now), path(3, now)]);
    assert!(!state.on_client(1, 10, now + SECOND));
    state.paths[1].on_backend(now + SECOND);
    assert_eq!(state.paths[1].spend(&[datagram(&[0; 15]); 3]), 2);
    state.on_client(0, 10, now + 2 * SECOND);
    assert!(!state.on_client(1, 10, now + 3 * SECOND), "the client was heard on the first path in between");
    assert!(state.on_client(1, 10, now + 4 * SECOND) && state.confirm(1));
    assert_eq!(state.paths[0].spend(&[datagram(&[0; 1200]); 3]), 3);

    let mut evict_at = |after: u32| state.evict_path(timeouts(now), now + after * SECOND);
    assert_eq!([evict_at(5), evict_at(11), evict_at(12), evict_at(500)], [true, false, true, false]);
    assert_eq!(state.paths[0].tuple.client.port(), 2);
}

/// Sessions as the first release with QUIC sent them, in every state that it hands over.
fn recorded() -> Vec<Value> {
    serde_json::from_str(include_str!("sessions-1.json")).unwrap()
}

#[test]
fn format_1_becomes_a_live_state_and_is_written_as_it_was() {
    let now = Instant::now();
    let mut stages = Vec::new();
    for then in recorded() {
        let saved = SavedSession::deserialize(&then).unwrap();
        let ports = then["paths"].as_array().unwrap().iter().map(|path| path["port"].as_i64().unwrap());
        let state = saved.restore(ports, now).unwrap();
        stages.push(stage(&state));
        let again =
            SavedSession::new(saved.record, &state, then["is_transparent"] == true, |port| *port as _, now);
        assert_eq!(serde_json::to_value(again).unwrap(), then);
    }
    assert_eq!(stages, [&["forwarding"; 5][..], &["rereading"], &["established"; 3]].concat());
}

#[test]
fn a_message_that_makes_no_sense_gives_no_state() {
    for (field, value) in [
        ("/paths", json!([])),
        ("/keys/id", json!(vec![0; 21])),
        ("/handshake/hello", Value::Null),
        ("/handshake/stream/ranges/0/end", json!(9999)),
    ] {
        let mut message = recorded().remove(0);
        *message.pointer_mut(field).unwrap() = value;
        let saved = SavedSession::deserialize(&message).unwrap();
        assert!(saved.restore::<(), ()>(std::iter::repeat(()), Instant::now()).is_none(), "{field}");
    }
}
