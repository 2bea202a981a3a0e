//! A backend that names itself to each client, and can be killed.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::Result;
use socket2::SockRef;

use super::ledger::Ledger;
use super::routes::Site;
use super::talk::{self, Talk};
use crate::wire::hello::{self, Opening};

pub struct Server {
    listener: TcpListener,
    /// Ends with the connections that may still be open.
    acceptor: JoinHandle<Vec<Weak<TcpStream>>>,
}

impl Server {
    pub fn start(address: Ipv4Addr, site: Site, bulk: u64, ledger: &Ledger) -> Result<Self> {
        let listener = TcpListener::bind((address, site.port()))?;
        let accepting = listener.try_clone()?;
        let ledger = ledger.clone();
        let acceptor = thread::spawn(move || {
            let mut open: Vec<Weak<TcpStream>> = Vec::new();
            while let Ok((socket, _)) = accepting.accept() {
                let socket = Arc::new(socket);
                let ledger = ledger.clone();
                open.retain(|socket| socket.strong_count() > 0);
                open.push(Arc::downgrade(&socket));
                // A failure before the hello is whole shows at the client, which gets no greeting.
                thread::spawn(move || serve(&socket, site, bulk, &ledger));
            }
            open
        });
        Ok(Self { listener, acceptor })
    }

    pub fn kill(self) -> Result<()> {
        SockRef::from(&self.listener).shutdown(Shutdown::Both)?;
        let open = self.acceptor.join().expect("the acceptor panicked");
        for socket in open.iter().filter_map(Weak::upgrade) {
            SockRef::from(&*socket).set_linger(Some(Duration::ZERO))?;
            // Fails only if the connection has ended already.
            let _ = socket.shutdown(Shutdown::Both);
        }
        Ok(())
    }
}

fn serve(mut socket: &TcpStream, site: Site, bulk: u64, ledger: &Ledger) -> Result<()> {
    talk::prepare(socket)?;
    let mut bytes = [0; hello::LENGTH];
    socket.read_exact(&mut bytes)?;
    let Ok(Opening::Ours(request)) = hello::read(&bytes) else {
        ledger.lock().violations.push(format!("{site:?} got a hello that no client sent"));
        return Ok(());
    };
    let receipt = ledger.lock().receipts.remove(&request.seed);
    socket.write_all(&[site as u8])?;
    let result = Talk { socket, seed: request.seed, bulk, ledger }.as_backend();
    if let Some(receipt) = receipt {
        // A client that has failed no longer waits for it.
        let _ = receipt.send(result);
    }
    Ok(())
}
