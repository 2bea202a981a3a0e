//! An API server in plain HTTP that only lists, and answers as a scenario tells it to.

use std::io::{self, BufRead, BufReader};
use std::net::SocketAddr;

use serde_json::{Value, json};

use crate::harness::*;

pub enum Reply {
    List(Vec<Value>),
    /// A first page. The request for the rest comes to the script too.
    Page(Vec<Value>),
    Error(u16),
}

pub struct MockServer(Backend);

impl MockServer {
    /// `script` is given the plural of the kind that is listed.
    pub fn start(script: impl Fn(&str) -> Reply + Send + Sync + 'static) -> Self {
        Self(Backend::scripted(move |peer| {
            let lines = BufReader::new(&peer.stream).lines().map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let Some(target) = head.first().and_then(|line| line.split(' ').nth(1)) else { return };
            let (path, query) = target.split_once('?').unwrap_or((target, ""));
            if query.contains("watch=true") {
                peer.try_send("HTTP/1.1 200 OK\r\n\r\n");
            } else if path.contains("/namespaces/") {
                // Without the Lease, the gateway writes nothing.
                peer.try_send(response(Reply::Error(403)));
            } else {
                peer.try_send(response(script(path.rsplit('/').next().unwrap())));
            }
            let _ = io::copy(&mut &peer.stream, &mut io::sink());
        }))
    }

    /// A gateway that binds Gateways' ports on the IP of `address`. It may not be ready yet.
    pub fn spawn_gateway(&self, address: SocketAddr) -> Gateway {
        let (folder, admin) = (Folder::empty(), free_address());
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "mock",
            "clusters": [{"name": "mock", "cluster": {"server": format!("http://{}", self.0.address)}}],
            "users": [{"name": "mock", "user": {}}],
            "contexts": [{"name": "mock", "context": {"cluster": "mock", "user": "mock"}}],
        });
        folder.write("kubeconfig", config.to_string());
        let mut command = snigate();
        command.env("KUBECONFIG", folder.path("kubeconfig")).current_dir(folder.path(""));
        for proxy in ["HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"] {
            command.env_remove(proxy);
        }
        command.args(["run", "--kubernetes", "--builtin-ca"]);
        command.args([format!("--gateway-address={}", address.ip()), format!("--admin={admin}")]);
        let process = Process::spawn(&mut command);
        wait_until("the admin address", || is_listening(admin));
        Gateway { process, folder, address, admin }
    }
}

fn response(reply: Reply) -> String {
    let (code, body) = match reply {
        Reply::List(items) => (200, json!({"metadata": {"resourceVersion": "1"}, "items": items})),
        Reply::Page(items) => {
            (200, json!({"metadata": {"resourceVersion": "1", "continue": "more"}, "items": items}))
        }
        Reply::Error(code) => (code, json!({"kind": "Status", "status": "Failure", "code": code})),
    };
    let body = body.to_string();
    format!("HTTP/1.1 {code} Mock\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}", body.len())
}
