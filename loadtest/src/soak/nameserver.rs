//! A nameserver that gives every name one address for a second, unless it is told to fail.

use std::net::{Ipv4Addr, UdpSocket};
use std::sync::{Arc, Mutex};
use std::{io, thread};

use super::routes::RESOLVED_ENDPOINT;
use crate::wire::dns::{Query, ResponseCode};

pub const PORT: u16 = 5300;

/// In seconds, for an address and for the lack of one.
pub const TTL: u32 = 1;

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
            let mut datagram = [0; 1500];
            while let Ok((length, peer)) = socket.recv_from(&mut datagram) {
                let Some(query) = Query::read(&datagram[..length]) else { continue };
                let mut state = state.lock().unwrap();
                state.failed +=
                    u64::from(state.mood != Mood::Answering && query.begins_like(RESOLVED_ENDPOINT));
                if let Some(code) = state.mood.code() {
                    // The resolver asks again.
                    let _ = socket.send_to(&query.reply(code, TTL, &[address]), peer);
                }
            }
        });
        Ok(server)
    }

    pub fn set(&self, mood: Mood) {
        self.0.lock().unwrap().mood = mood;
    }

    /// Those for the declared endpoint's name.
    pub fn failed_queries(&self) -> u64 {
        self.0.lock().unwrap().failed
    }
}

impl Mood {
    fn code(self) -> Option<ResponseCode> {
        match self {
            Self::Answering => Some(ResponseCode::NoError),
            Self::Silent => None,
            Self::ServerFailure => Some(ResponseCode::ServerFailure),
            Self::NoSuchName => Some(ResponseCode::NoSuchName),
        }
    }
}
