//! Backends: one that a test plays by hand, and ones that serve by themselves.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Shutdown, SocketAddr};
use std::sync::Arc;
use std::thread;

use socket2::Socket;

use super::peer::RECEIVE_BUFFER;
use super::{PATIENCE, Peer, lab};

fn any_port() -> SocketAddr {
    (if lab::is_open() { lab::BACKEND } else { Ipv4Addr::LOCALHOST }, 0).into()
}

/// A listener on loopback, which stops when dropped.
pub struct Backend {
    pub address: SocketAddr,
    pub listener: Arc<Socket>,
}

impl Backend {
    /// A backend whose connections the test takes with [`accept`](Self::accept).
    pub fn manual() -> Self {
        Self::listen(any_port(), 1024)
    }

    /// Runs `script` on a thread for each connection.
    pub fn scripted(script: impl Fn(Peer) + Send + Sync + 'static) -> Self {
        Self::scripted_at(any_port(), script)
    }

    pub fn scripted_at(address: SocketAddr, script: impl Fn(Peer) + Send + Sync + 'static) -> Self {
        let backend = Self::listen(address, 1024);
        let listener = Arc::clone(&backend.listener);
        let script = Arc::new(script);
        thread::spawn(move || {
            loop {
                match listener.accept() {
                    Ok((socket, _)) => {
                        let script = Arc::clone(&script);
                        thread::spawn(move || script(Peer::new(socket.into())));
                    }
                    // What a listener that has been shut down answers.
                    Err(error) if error.kind() == ErrorKind::InvalidInput => return,
                    Err(_) => {}
                }
            }
        });
        backend
    }

    /// Greets with `name` and a newline, then echoes everything, the hello included.
    pub fn named(name: &str) -> Self {
        Self::named_at(any_port(), name)
    }

    pub fn named_at(address: SocketAddr, name: &str) -> Self {
        let greeting = format!("{name}\n");
        Self::scripted_at(address, move |peer| {
            peer.try_send(&greeting);
            // Clients leave in every way, and the test judges from the client's side.
            let _ = io::copy(&mut &peer.stream, &mut &peer.stream);
        })
    }

    /// A backend that leaves a dial unanswered, for as long as the returned peer fills its queue.
    pub fn unresponsive() -> (Self, Peer) {
        let backend = Self::listen(any_port(), 0);
        let filler = Peer::connect(backend.address);
        (backend, filler)
    }

    pub fn listen(address: SocketAddr, backlog: i32) -> Self {
        let listener = lab::socket_for(address);
        listener.set_recv_buffer_size(RECEIVE_BUFFER).unwrap();
        listener.set_read_timeout(Some(PATIENCE)).unwrap();
        listener.set_reuse_address(true).unwrap();
        listener.bind(&address.into()).unwrap();
        listener.listen(backlog).unwrap();
        Self { address: listener.local_addr().unwrap().as_socket().unwrap(), listener: Arc::new(listener) }
    }

    #[track_caller]
    pub fn accept(&self) -> Peer {
        loop {
            match self.listener.accept() {
                Ok((socket, _)) => return Peer::new(socket.into()),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => panic!("no connection reached the backend: {error}"),
            }
        }
    }

    /// Checks that no connection is waiting at a manual backend.
    #[track_caller]
    pub fn assert_not_dialled(&self) {
        self.listener.set_nonblocking(true).unwrap();
        let waiting = self.listener.accept().is_ok();
        self.listener.set_nonblocking(false).unwrap();
        assert!(!waiting, "a connection reached the backend");
    }
}

impl Drop for Backend {
    fn drop(&mut self) {
        let _ = self.listener.shutdown(Shutdown::Both);
    }
}
