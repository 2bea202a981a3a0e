//! A listener with a thread and a runtime of its own, so that it answers under load.

use std::io;

use socket2::Socket;
use tokio::sync::oneshot;

use super::{Request, Response};

pub struct Server {
    socket: Socket,
    open: Option<oneshot::Sender<()>>,
    close: oneshot::Sender<()>,
    closed: oneshot::Receiver<()>,
}

impl Server {
    /// It accepts nothing until [`Self::open`].
    pub fn spawn<F>(
        name: &str,
        socket: Socket,
        handle: impl Fn(Request) -> F + Send + Sync + 'static,
    ) -> io::Result<Self>
    where
        F: Future<Output = Response> + Send + 'static,
    {
        // Large answers are built beside the runtime, so that probes never wait for them, and two
        // at a time at most, which bounds their memory.
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(2)
            .thread_name(name)
            .build()?;
        let listener = {
            let _inside = runtime.enter();
            tokio::net::TcpListener::from_std(socket.try_clone()?.into())?
        };
        let [(open, on_open), (close, on_close), (done, closed)] = [(); 3].map(|()| oneshot::channel());
        let serve = async move {
            if on_open.await.is_ok() {
                super::serve(listener, on_close, handle).await;
            }
            drop(done);
        };
        std::thread::Builder::new().name(name.to_owned()).spawn(move || runtime.block_on(serve))?;
        Ok(Self { socket, open: Some(open), close, closed })
    }

    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    pub fn open(&mut self) {
        let _ = self.open.take().map(|open| open.send(()));
    }

    /// Stops accepting, and finishes the answers that are under way.
    pub fn close(self) -> impl Future<Output = ()> {
        drop((self.socket, self.close));
        async { drop(self.closed.await) }
    }
}
