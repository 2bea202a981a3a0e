//! The proxies whose files are imported.

use std::process::Command;

use super::stage::Stage;
use crate::harness::namespace::on;
use crate::harness::{Process, is_listening, wait_until};

#[derive(Clone, Copy, Debug)]
pub enum Proxy {
    Nginx,
    Haproxy,
    Sniproxy,
}

impl Proxy {
    pub fn file_name(self) -> &'static str {
        match self {
            Self::Nginx => "nginx.conf",
            Self::Haproxy => "haproxy.cfg",
            Self::Sniproxy => "sniproxy.conf",
        }
    }

    /// Starts it on the stage's files, and waits until it listens.
    pub fn start(self, stage: &Stage) -> Process {
        let mut process = Process::spawn(self.command().current_dir(stage.folder.path("")));
        wait_until("the proxy to listen", || {
            assert!(process.is_running(), "{self:?} refused its file");
            stage.listeners.iter().all(|listener| is_listening(listener.address))
        });
        process
    }

    /// Each serves from the one process that is started, so that a signal to it stops or ends all traffic.
    fn command(self) -> Command {
        const NGINX_MAIN: &str = "load_module /usr/lib/nginx/modules/ngx_stream_module.so; \
            daemon off; master_process off; pid nginx.pid; error_log stderr;";
        let file = self.file_name();
        let (program, args): (_, &[&str]) = match self {
            Self::Nginx => ("nginx", &["-p", "./", "-e", "stderr", "-g", NGINX_MAIN, "-c", file]),
            Self::Haproxy => ("haproxy", &["-db", "-n", "400", "-f", file]),
            // If it took itself for root, it would change to a user that the test's namespace doesn't have.
            Self::Sniproxy => ("unshare", &["--user", "sniproxy", "-f", "-n", "1024", "-c", file]),
        };
        let mut command = on(None, program);
        command.args(args);
        command
    }
}
