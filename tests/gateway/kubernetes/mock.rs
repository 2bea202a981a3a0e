//! An API server in plain HTTP that lists and watches, and answers as a scenario tells it to.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use super::cluster::object;
use crate::harness::*;

pub const GATEWAY_KINDS: [&str; 5] =
    ["gatewayclasses", "gateways", "tlsroutes", "tcproutes", "referencegrants"];

pub enum Reply {
    List(Vec<Value>),
    /// A first page. The request for the rest comes to the script too.
    Page(Vec<Value>),
    Error(u16),
    Document(Value),
}

pub struct MockServer {
    state: Arc<State>,
    /// Holds the kubeconfig.
    folder: Folder,
    _listener: Backend,
}

#[derive(Default)]
struct State {
    /// By plural, namespace and name.
    objects: Mutex<BTreeMap<(String, String, String), Value>>,
    /// Each with the plural of its kind.
    watches: Mutex<Vec<(String, TcpStream)>>,
    lacks_domain_crds: AtomicBool,
    lacks_gateway_api: AtomicBool,
}

impl MockServer {
    /// Has these objects, and our GatewayClass.
    pub fn holding(objects: &[Value]) -> Self {
        Self::scripted(objects, |_| None)
    }

    /// `script` is given the plural of the kind that is listed, and may answer in place of the objects.
    pub fn scripted(
        objects: &[Value],
        script: impl Fn(&str) -> Option<Reply> + Send + Sync + 'static,
    ) -> Self {
        let state = Arc::new(State::default());
        state.store(object("GatewayClass", "snigate", json!({"controllerName": "snigate.io/gateway"})));
        for object in objects {
            state.store(object.clone());
        }
        let served = state.clone();
        let listener = Backend::scripted(move |peer| served.answer(&peer, &script));
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "mock",
            "clusters": [{"name": "mock", "cluster": {"server": format!("http://{}", listener.address)}}],
            "users": [{"name": "mock", "user": {}}],
            "contexts": [{"name": "mock", "context": {"cluster": "mock", "user": "mock"}}],
        });
        let folder = Folder::empty();
        folder.write("kubeconfig", config.to_string());
        Self { state, folder, _listener: listener }
    }

    /// Whether discovery shows Route and Domain, as it does at first.
    pub fn set_domain_crds(&self, are_installed: bool) {
        self.state.lacks_domain_crds.store(!are_installed, Ordering::Relaxed);
    }

    /// Whether discovery shows Gateway API, as it does at first.
    pub fn set_gateway_api(&self, is_installed: bool) {
        self.state.lacks_gateway_api.store(!is_installed, Ordering::Relaxed);
    }

    /// Adds or replaces an object, once its kind is being watched.
    pub fn apply(&self, object: Value) {
        let kind = plural(&object);
        wait_until("a watch", || self.state.watches.lock().unwrap().iter().any(|(of, _)| *of == kind));
        let event = json!({"type": "MODIFIED", "object": self.state.store(object)});
        for (_, stream) in self.state.watches.lock().unwrap().iter_mut().filter(|(of, _)| *of == kind) {
            // The watch of a command that has ended is closed.
            let _ = stream.write_all(format!("{event}\n").as_bytes());
        }
    }

    /// The binary, with this server's credentials.
    pub fn snigate(&self) -> Command {
        let mut command = snigate();
        command.env("KUBECONFIG", self.folder.path("kubeconfig")).current_dir(self.folder.path(""));
        for proxy in ["HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"] {
            command.env_remove(proxy);
        }
        command
    }

    /// A gateway that binds Gateways' ports on the IP of `address`. It may not be ready yet.
    pub fn spawn_gateway(&self, address: SocketAddr, flags: &[&str]) -> Gateway {
        let admin = free_address();
        let mut command = self.snigate();
        command.args(["run", "--kubernetes", "--builtin-ca"]).args(flags);
        command.args([format!("--gateway-address={}", address.ip()), format!("--admin={admin}")]);
        let process = Process::spawn(&mut command);
        wait_until("the admin address", || is_listening(admin));
        Gateway { process, folder: Folder::empty(), address, admin }
    }
}

impl State {
    /// Gives the object with the defaults that a real server fills in.
    fn store(&self, mut object: Value) -> Value {
        object["metadata"]["resourceVersion"] = "1".into();
        for parent in
            object.pointer_mut("/spec/parentRefs").and_then(Value::as_array_mut).into_iter().flatten()
        {
            parent["group"] = "gateway.networking.k8s.io".into();
            parent["kind"] = "Gateway".into();
        }
        let [namespace, name] = ["namespace", "name"].map(|key| object["metadata"][key].to_string());
        self.objects.lock().unwrap().insert((plural(&object), namespace, name), object.clone());
        object
    }

    fn answer(&self, peer: &Peer, script: &impl Fn(&str) -> Option<Reply>) {
        let lines = BufReader::new(&peer.stream).lines().map_while(Result::ok);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let Some(target) = head.first().and_then(|line| line.split(' ').nth(1)) else { return };
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let kind = path.rsplit('/').next().unwrap();
        if query.contains("watch=true") {
            peer.try_send("HTTP/1.1 200 OK\r\n\r\n");
            self.watches.lock().unwrap().push((kind.to_owned(), peer.stream.try_clone().unwrap()));
        } else if path.contains("/namespaces/") {
            // Without the Lease, the gateway writes nothing.
            peer.try_send(response(Reply::Error(403)));
        } else {
            let reply = self.discovery(path).or_else(|| script(kind));
            peer.try_send(response(reply.unwrap_or_else(|| self.list(kind))));
        }
        let _ = io::copy(&mut &peer.stream, &mut io::sink());
    }

    fn list(&self, kind: &str) -> Reply {
        let objects = self.objects.lock().unwrap();
        Reply::List(
            objects.iter().filter(|((of, ..), _)| of == kind).map(|(_, object)| object.clone()).collect(),
        )
    }

    fn discovery(&self, path: &str) -> Option<Reply> {
        let mut crds = vec![("snigate.io", &["listenerpolicies", "routepolicies", "backendpolicies"][..])];
        if !self.lacks_domain_crds.load(Ordering::Relaxed) {
            crds.push(("networks.blanketops.dev", &["routes", "domains"]));
        }
        if !self.lacks_gateway_api.load(Ordering::Relaxed) {
            crds.push(("gateway.networking.k8s.io", &GATEWAY_KINDS));
        }
        if path == "/apis" {
            let version = |name| json!({"groupVersion": format!("{name}/v1alpha1"), "version": "v1alpha1"});
            let groups = crds.iter().map(|(name, _)| json!({"name": name, "versions": [version(name)]}));
            return Some(Reply::Document(json!({"groups": Vec::from_iter(groups)})));
        }
        let (_, plurals) = crds.iter().find(|(name, _)| path == format!("/apis/{name}/v1alpha1"))?;
        let resources = plurals.iter().map(|name| json!({"name": name}));
        Some(Reply::Document(json!({"resources": Vec::from_iter(resources)})))
    }
}

fn plural(object: &Value) -> String {
    let kind = object["kind"].as_str().unwrap().to_lowercase().replace("policy", "policie");
    if kind.ends_with('s') { kind + "es" } else { kind + "s" }
}

fn response(reply: Reply) -> String {
    let (code, body) = match reply {
        Reply::List(items) => (200, json!({"metadata": {"resourceVersion": "1"}, "items": items})),
        Reply::Page(items) => {
            (200, json!({"metadata": {"resourceVersion": "1", "continue": "more"}, "items": items}))
        }
        Reply::Document(body) => (200, body),
        Reply::Error(code) => (code, json!({"kind": "Status", "status": "Failure", "code": code})),
    };
    let body = body.to_string();
    format!("HTTP/1.1 {code} Mock\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}", body.len())
}
