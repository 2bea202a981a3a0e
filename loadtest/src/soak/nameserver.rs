//! A nameserver that gives every name one address for a second, unless it is told to fail.

use std::net::{Ipv4Addr, UdpSocket};
use std::sync::{Arc, Mutex};
use std::{io, thread};

pub const PORT: u16 = 5300;

const HEADER: usize = 12;

#[derive(Clone, Copy, PartialEq)]
pub enum Mood {
    Answering,
    Silent,
    ServerFailure,
    NoSuchName,
}

pub struct Nameserver(Arc<Mutex<State>>);

struct State {
    mood: Mood,
    failed: u64,
}

impl Nameserver {
    pub fn start(address: Ipv4Addr) -> io::Result<Self> {
        let socket = UdpSocket::bind((address, PORT))?;
        let state = Arc::new(Mutex::new(State { mood: Mood::Answering, failed: 0 }));
        let server = Self(state.clone());
        thread::spawn(move || {
            let mut query = [0; 1500];
            while let Ok((length, peer)) = socket.recv_from(&mut query) {
                let mut state = state.lock().unwrap();
                state.failed += u64::from(state.mood != Mood::Answering);
                if let Some(reply) = reply(&query[..length], state.mood, address) {
                    // The resolver asks again.
                    let _ = socket.send_to(&reply, peer);
                }
            }
        });
        Ok(server)
    }

    pub fn set(&self, mood: Mood) {
        self.0.lock().unwrap().mood = mood;
    }

    pub fn failed_queries(&self) -> u64 {
        self.0.lock().unwrap().failed
    }
}

fn reply(query: &[u8], mood: Mood, address: Ipv4Addr) -> Option<Vec<u8>> {
    let code = match mood {
        Mood::Answering => 0,
        Mood::Silent => return None,
        Mood::ServerFailure => 2,
        Mood::NoSuchName => 3,
    };
    let name_end = HEADER + query.get(HEADER..)?.iter().position(|&byte| byte == 0)? + 1;
    let mut reply = query.get(..name_end + 4)?.to_vec();
    let answers = code == 0 && reply[name_end..][..2] == [0, 1];
    reply[2..HEADER].copy_from_slice(&[0x85, 0x80 | code, 0, 1, 0, answers.into(), 0, 0, 0, 0]);
    if answers {
        // The question's name, type A, class IN, a TTL of 1, and four bytes.
        reply.extend([0xc0, HEADER as u8, 0, 1, 0, 1, 0, 0, 0, 1, 0, 4]);
        reply.extend(address.octets());
    }
    Some(reply)
}
