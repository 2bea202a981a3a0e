//! Passes accepted connections from workers to a server on another thread.

use std::collections::VecDeque;
use std::net::TcpStream;
use std::sync::Mutex;

use tokio::sync::Notify;

use super::task::locked;

/// A connection beyond this many closes the oldest, so a flood holds few descriptors and can't keep a newcomer out.
const CAPACITY: usize = 64;

#[derive(Default)]
pub struct Backlog {
    streams: Mutex<VecDeque<TcpStream>>,
    added: Notify,
}

impl Backlog {
    pub fn push(&self, stream: TcpStream) {
        let mut streams = locked(&self.streams);
        if streams.len() == CAPACITY {
            streams.pop_front();
        }
        streams.push_back(stream);
        self.added.notify_one();
    }

    pub async fn pop(&self) -> TcpStream {
        loop {
            if let Some(stream) = locked(&self.streams).pop_front() {
                return stream;
            }
            self.added.notified().await;
        }
    }
}
