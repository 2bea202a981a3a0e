//! Brings a dial that waits for a DNS answer or a probe back to its worker, from the thread where that wait ends.

use std::sync::{Arc, mpsc};
use std::task::{Wake, Waker};

use super::shared::Shared;

/// The slot of a waiting dial. It may hold another connection by the time of the wake-up, which one more run doesn't harm.
#[derive(Clone, Copy)]
pub enum WaitingDial {
    Tcp(usize),
    Quic(usize),
}

/// One worker's queue of dials whose wait is over.
pub struct WokenDials {
    shared: Arc<Shared>,
    worker: usize,
    sender: mpsc::Sender<WaitingDial>,
    receiver: mpsc::Receiver<WaitingDial>,
}

impl WokenDials {
    pub fn new(worker: usize, shared: Arc<Shared>) -> Self {
        let (sender, receiver) = mpsc::channel();
        Self { shared, worker, sender, receiver }
    }

    pub fn waker(&self, dial: WaitingDial) -> Waker {
        let sender = self.sender.clone();
        Arc::new(DialWaker { shared: self.shared.clone(), worker: self.worker, sender, dial }).into()
    }

    pub fn pop(&self) -> Option<WaitingDial> {
        self.receiver.try_recv().ok()
    }
}

struct DialWaker {
    shared: Arc<Shared>,
    worker: usize,
    sender: mpsc::Sender<WaitingDial>,
    dial: WaitingDial,
}

impl Wake for DialWaker {
    fn wake(self: Arc<Self>) {
        let _ = self.sender.send(self.dial);
        let _ = self.shared.wakers[self.worker].wake();
    }
}
