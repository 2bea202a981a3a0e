//! `--control`: the one door by which a command changes a running gateway. Only its owner may open it.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hyper::{Method, StatusCode};
use tempfile::TempDir;
use tokio::net::UnixListener;

use super::connections;
use super::http::{self, HttpRequest, HttpResponse};
use super::query::{Query, Rejection};
use crate::controller::Gateway;
use crate::net::Acceptor;
use crate::sys::task::Task;

/// Short, because the whole path of a Unix socket has about 100 bytes.
const DRAFT: &str = "s";

pub struct ControlSocket {
    path: PathBuf,
    /// The inode of the socket that was published last, and the task that serves it.
    published: Option<(u64, Task)>,
}

impl ControlSocket {
    /// Tries all that can fail, and changes nothing. Only an upgrade may replace a socket in use.
    pub fn prepare(path: &Path, is_upgrade: bool) -> io::Result<Self> {
        let path = std::path::absolute(path)?;
        std::os::unix::net::SocketAddr::from_pathname(&path)?;
        if fs::symlink_metadata(&path).is_ok_and(|found| !found.file_type().is_socket()) {
            return Err(io::Error::other("something other than a socket is there"));
        }
        if !is_upgrade && std::os::unix::net::UnixStream::connect(&path).is_ok() {
            return Err(io::Error::other("another process listens there"));
        }
        let socket = Self { path, published: None };
        socket.draft().map(|_| socket)
    }

    /// Puts a socket of this process at the path, unless one is there.
    pub fn publish(&mut self, gateway: Arc<Gateway>) {
        if !self.is_ours()
            && let Err(error) = self.replace(gateway)
        {
            tracing::error!(path = ?self.path, %error, "can't open the control socket");
        }
    }

    fn replace(&mut self, gateway: Arc<Gateway>) -> io::Result<()> {
        let (folder, listener) = self.draft()?;
        let draft = folder.path().join(DRAFT);
        let inode = fs::metadata(&draft)?.ino();
        fs::rename(draft, &self.path)?;
        self.published = Some((inode, tokio::spawn(serve(listener, gateway)).into()));
        Ok(())
    }

    /// The socket is bound in a private folder, so that nobody can connect before its mode is set.
    fn draft(&self) -> io::Result<(TempDir, UnixListener)> {
        let parent = self.path.parent().ok_or(io::ErrorKind::IsADirectory)?;
        let private = Permissions::from_mode(0o700);
        let folder = tempfile::Builder::new().prefix(".").permissions(private).tempdir_in(parent)?;
        let draft = folder.path().join(DRAFT);
        let listener = UnixListener::bind(&draft)?;
        fs::set_permissions(&draft, Permissions::from_mode(0o600))?;
        Ok((folder, listener))
    }

    fn is_ours(&self) -> bool {
        let Some((inode, _)) = &self.published else { return false };
        fs::symlink_metadata(&self.path).is_ok_and(|found| found.ino() == *inode)
    }
}

impl Drop for ControlSocket {
    /// After an upgrade the socket there is the new process's, and stays.
    fn drop(&mut self) {
        if self.is_ours() {
            let _ = fs::remove_file(&self.path);
        }
    }
}

async fn serve(listener: UnixListener, gateway: Arc<Gateway>) {
    let handle = |(stream, _), _| {
        let gateway = gateway.clone();
        http::exchange(stream, move |request| {
            let gateway = gateway.clone();
            let answered = tokio::task::spawn_blocking(move || answer(&gateway, &request));
            async { answered.await.unwrap_or_else(|_| http::internal_error()) }
        })
    };
    let acceptor = Acceptor::new("control", http::MAX_CONNECTIONS);
    acceptor.run(|| listener.accept(), std::future::pending::<()>(), handle).await;
}

fn answer(gateway: &Gateway, request: &HttpRequest) -> HttpResponse {
    if request.method != Method::POST || request.uri.path() != "/cut" {
        return http::text(StatusCode::NOT_FOUND, "not found; try POST /cut\n");
    }
    connections::cut(gateway, &Query::of(request)).unwrap_or_else(Rejection::response)
}
