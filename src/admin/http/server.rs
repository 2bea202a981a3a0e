//! A listener with a thread and a runtime of its own, so that it answers under load.

use std::io;
use std::sync::Arc;

use socket2::Socket;
use tokio::sync::oneshot;

use super::incoming::Incoming;
use super::message::{Request, Response};
use super::serve::serve;
use crate::model::Networks;
use crate::sys::backlog::Backlog;
use crate::telemetry::log::panic;

pub enum Source {
    Listener(Socket),
    /// Connections that workers have accepted.
    Workers(Arc<Backlog>),
}

pub struct Server {
    socket: Option<Socket>,
    open: Option<oneshot::Sender<()>>,
    close: oneshot::Sender<()>,
    closed: oneshot::Receiver<()>,
}

impl Server {
    /// The server accepts nothing until [`Self::open`]. Peers among `proxies` may send a PROXY header first.
    pub fn spawn<F>(
        name: &'static str,
        source: Source,
        proxies: Networks,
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
            // These threads only build answers, and the runtime catches their panics.
            .on_thread_start(panic::recover_on_this_thread)
            .build()?;
        let (incoming, socket) = match source {
            Source::Listener(socket) => {
                let _inside = runtime.enter();
                (
                    Incoming::Listener(tokio::net::TcpListener::from_std(socket.try_clone()?.into())?),
                    Some(socket),
                )
            }
            Source::Workers(accepted) => (Incoming::Workers(accepted), None),
        };
        let (open, on_open) = oneshot::channel();
        let (close, on_close) = oneshot::channel();
        let (done, closed) = oneshot::channel();
        let serving = async move {
            if on_open.await.is_ok() {
                serve(name, incoming, proxies, on_close, handle).await;
            }
            drop(done);
        };
        std::thread::Builder::new().name(name.to_owned()).spawn(move || runtime.block_on(serving))?;
        Ok(Self { socket, open: Some(open), close, closed })
    }

    pub fn socket(&self) -> Option<&Socket> {
        self.socket.as_ref()
    }

    pub fn open(&mut self) {
        if let Some(open) = self.open.take() {
            let _ = open.send(());
        }
    }

    /// Stops accepting, and finishes the answers that are under way.
    pub fn close(self) -> impl Future<Output = ()> {
        drop((self.socket, self.close));
        async { drop(self.closed.await) }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};

    use hyper::StatusCode;

    use super::*;
    use crate::admin::http::message::text;
    use crate::telemetry::log::testing::in_child;
    use crate::telemetry::log::{self, Format, Level};

    async fn answer(request: Request) -> Response {
        match request.uri.path() {
            "/inline" => panic!("inline"),
            "/blocking" => tokio::task::spawn_blocking(|| panic!("blocking")).await.unwrap(),
            _ => text(StatusCode::OK, ""),
        }
    }

    #[test]
    fn a_panic_costs_only_its_request() {
        let (status, log) = in_child(|| {
            let _log = log::start(Level::Info, Format::Text).unwrap();
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            listener.set_nonblocking(true).unwrap();
            let address = listener.local_addr().unwrap();
            let mut server =
                Server::spawn("admin", Source::Listener(listener.into()), Networks::default(), answer)
                    .unwrap();
            server.open();
            for (path, code) in [("/inline", 500), ("/blocking", 500), ("/", 200)] {
                let mut client = TcpStream::connect(address).unwrap();
                let mut response = String::new();
                write!(client, "GET {path} HTTP/1.1\r\n\r\n").unwrap();
                client.read_to_string(&mut response).unwrap();
                assert!(response.starts_with(&format!("HTTP/1.1 {code}")), "{path}: {response}");
            }
        });
        assert_eq!(status, Some(0), "{log}");
        assert!(log.contains(r#"cause="inline""#) && log.contains(r#"cause="blocking""#), "{log}");
    }
}
