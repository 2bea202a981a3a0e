//! The read-only admin address. It has a thread and a runtime of its own, to answer under load.

mod metrics;
mod routes;
pub mod status;

use std::io;
use std::sync::Arc;

use socket2::Socket;
use tokio::sync::oneshot;

use crate::gateway::Gateway;
use crate::http;

pub struct Admin {
    socket: Socket,
    open: Option<oneshot::Sender<()>>,
    close: oneshot::Sender<()>,
    closed: oneshot::Receiver<()>,
}

impl Admin {
    /// It accepts nothing until [`Self::open`].
    pub fn spawn(socket: Socket, gateway: Arc<Gateway>) -> io::Result<Self> {
        // Large answers are built beside the runtime, so that probes never wait for them, and two
        // at a time at most, which bounds their memory.
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(2)
            .thread_name("admin")
            .build()?;
        let listener = {
            let _inside = runtime.enter();
            tokio::net::TcpListener::from_std(socket.try_clone()?.into())?
        };
        let [(open, on_open), (close, on_close), (done, closed)] = [(); 3].map(|()| oneshot::channel());
        let serve = async move {
            if on_open.await.is_ok() {
                http::serve(listener, on_close, move |request| routes::answer(gateway.clone(), request))
                    .await;
            }
            drop(done);
        };
        std::thread::Builder::new().name("admin".to_owned()).spawn(move || runtime.block_on(serve))?;
        Ok(Self { socket, open: Some(open), close, closed })
    }

    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    pub fn open(&mut self) {
        let _ = self.open.take().map(|open| open.send(()));
    }

    /// Stops accepting, and finishes the answers that are under way.
    pub async fn close(self) {
        drop((self.socket, self.close));
        let _ = self.closed.await;
    }
}
