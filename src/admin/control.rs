//! `--control`: the one door by which a command changes a running gateway. Only its owner may open it.

use std::convert::Infallible;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, StatusCode};
use hyper_util::rt::TokioIo;
use tempfile::TempDir;
use tokio::net::UnixListener;

use super::connections;
use super::http::{self, Request, Response};
use super::query::{BadRequest, Query};
use crate::controller::Gateway;
use crate::sys::task::blocking;

const DEADLINE: Duration = Duration::from_secs(30);
const ACCEPT_BACK_OFF: Duration = Duration::from_millis(50);
const DRAFT: &str = "s";

pub struct ControlSocket {
    path: PathBuf,
    inode: u64,
    /// It is bound in a private folder, so that nobody can connect before its mode is set.
    draft: Option<(TempDir, UnixListener)>,
}

impl ControlSocket {
    /// Does all that can fail, and changes nothing at `path` yet. Only an upgrade may replace a socket in use.
    pub fn prepare(path: &Path, is_upgrade: bool) -> io::Result<Self> {
        let path = std::path::absolute(path)?;
        std::os::unix::net::SocketAddr::from_pathname(&path)?;
        if fs::symlink_metadata(&path).is_ok_and(|found| !found.file_type().is_socket()) {
            return Err(io::Error::other("something other than a socket is there"));
        }
        if !is_upgrade && std::os::unix::net::UnixStream::connect(&path).is_ok() {
            return Err(io::Error::other("another process listens there"));
        }
        let parent = path.parent().ok_or(io::ErrorKind::IsADirectory)?;
        let folder = tempfile::Builder::new()
            .prefix(".")
            .permissions(Permissions::from_mode(0o700))
            .tempdir_in(parent)?;
        let draft = folder.path().join(DRAFT);
        let listener = UnixListener::bind(&draft)?;
        fs::set_permissions(&draft, Permissions::from_mode(0o600))?;
        Ok(Self { path, inode: fs::metadata(&draft)?.ino(), draft: Some((folder, listener)) })
    }

    pub fn publish(&mut self, gateway: Arc<Gateway>) {
        let Some((folder, listener)) = self.draft.take() else { return };
        match fs::rename(folder.path().join(DRAFT), &self.path) {
            Ok(()) => drop(tokio::spawn(serve(listener, gateway))),
            Err(error) => tracing::error!(path = ?self.path, %error, "can't open the control socket"),
        }
    }
}

impl Drop for ControlSocket {
    /// After an upgrade the socket there is the new process's, and stays.
    fn drop(&mut self) {
        if fs::symlink_metadata(&self.path).is_ok_and(|found| found.ino() == self.inode) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

async fn serve(listener: UnixListener, gateway: Arc<Gateway>) {
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_BACK_OFF).await;
            continue;
        };
        let gateway = gateway.clone();
        let service = service_fn(move |request: hyper::Request<_>| {
            let (gateway, request) = (gateway.clone(), request.into_parts().0);
            blocking(move || Ok::<_, Infallible>(answer(&gateway, &request)))
        });
        let exchange =
            http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), service);
        tokio::spawn(tokio::time::timeout(DEADLINE, exchange));
    }
}

fn answer(gateway: &Gateway, request: &Request) -> Response {
    match (&request.method, request.uri.path()) {
        (&Method::POST, "/cut") => {
            connections::cut(gateway, &Query::of(request)).unwrap_or_else(BadRequest::response)
        }
        _ => http::text(StatusCode::NOT_FOUND, "not found; try POST /cut\n"),
    }
}
