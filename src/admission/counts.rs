//! The open connections of an ingress or a route, in all and for each client.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use once_cell::race::OnceBox;

use super::clients::{Client, ClientCounts};

/// The two are counted apart against every limit. The end of a QUIC connection can't be seen, so its session counts
/// for long after it, and must not take the room that the client needs to fall back on TCP.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Transport {
    Tcp,
    Quic,
}

/// A transport's counts are made by its first connection, since most routes of a large table have none.
#[derive(Default)]
pub struct OpenCounts(OnceBox<[OnceLock<Arc<Counts>>; 2]>);

#[derive(Default)]
struct Counts {
    open: AtomicUsize,
    clients: OnceLock<Box<ClientCounts>>,
}

impl OpenCounts {
    pub fn of(&self, transport: Transport) -> usize {
        self.get(transport).map_or(0, |counts| counts.open.load(Relaxed))
    }

    pub fn total(&self) -> usize {
        self.of(Transport::Tcp) + self.of(Transport::Quic)
    }

    pub fn of_client(&self, client: Client, transport: Transport) -> usize {
        self.get(transport).and_then(|counts| counts.clients.get()).map_or(0, |clients| clients.count(client))
    }

    /// Counts one more connection, and also gives how many the transport has with it. With `per_client` it counts for
    /// that client too, or gives `None` if the client has that many already.
    pub fn add(&self, transport: Transport, per_client: Option<(Client, usize)>) -> Option<(Counted, usize)> {
        let counts = self.0.get_or_init(Box::default)[transport as usize].get_or_init(Arc::default);
        if per_client.is_some_and(|(client, limit)| !counts.clients().try_add(client, limit)) {
            return None;
        }
        let open = counts.open.fetch_add(1, Relaxed) + 1;
        Some((Counted { counts: counts.clone(), client: per_client.map(|(client, _)| client) }, open))
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        let mut clients = self.0.get().into_iter().flatten().filter_map(|counts| counts.get()?.clients.get());
        self.total() == 0 && clients.all(|clients| clients.is_empty())
    }

    fn get(&self, transport: Transport) -> Option<&Arc<Counts>> {
        self.0.get()?[transport as usize].get()
    }
}

impl Counts {
    fn clients(&self) -> &ClientCounts {
        self.clients.get_or_init(|| ClientCounts::new().into())
    }
}

/// Counts as one open connection for as long as it lives.
pub struct Counted {
    counts: Arc<Counts>,
    client: Option<Client>,
}

impl Counted {
    /// Counts the connection for this client from now on. False if the client has `limit` already.
    pub fn assign(&mut self, client: Client, limit: usize) -> bool {
        self.release_client();
        self.client = self.counts.clients().try_add(client, limit).then_some(client);
        self.client.is_some()
    }

    fn release_client(&mut self) {
        if let Some(client) = self.client.take() {
            self.counts.clients().remove(client);
        }
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.release_client();
        self.counts.open.fetch_sub(1, Relaxed);
    }
}
