//! The port at which the sidecar answers the kubelet for its workload.

use std::convert::Infallible;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper::{HeaderMap, Request};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::{ServerConnection, StreamOwned};
use serde_json::{Value, json};

use crate::harness::*;

/// Far longer than a loaded machine needs.
const TIMEOUT_SECONDS: u32 = 15;

struct Setup {
    sidecar: Sidecar,
    /// Stands for the Pod's address, which is not 127.0.0.1.
    address: SocketAddr,
    _folder: Folder,
}

impl Setup {
    fn start(workload: &Backend, probes: &[(&str, Value)]) -> Self {
        Self::start_at(free_address(), workload, probes, &[])
    }

    fn start_at(address: SocketAddr, workload: &Backend, probes: &[(&str, Value)], flags: &[&str]) -> Self {
        let mut args = vec![format!("--probe-listen={address}")];
        for (name, mut probe) in probes.iter().cloned() {
            probe.as_object_mut().unwrap().entry("timeoutSeconds").or_insert(TIMEOUT_SECONDS.into());
            args.push(format!("--probe={name}={probe}"));
        }
        let args: Vec<_> = args.iter().map(String::as_str).chain(flags.iter().copied()).collect();
        let folder = Folder::empty();
        let sidecar = Sidecar::start(&folder.path(""), workload, &args);
        wait_until("the port for probes", || is_listening(address));
        Self { sidecar, address, _folder: folder }
    }

    fn verdict(&self, name: &str) -> u16 {
        http(self.address, "GET", &format!("/{name}")).unwrap().status
    }

    fn ask(&self, request: &str) -> Peer {
        let kubelet = Peer::connect(self.address);
        kubelet.send(request);
        kubelet
    }
}

fn get(workload: &Backend, path: &str) -> Value {
    json!({"httpGet": {"port": workload.address.port(), "path": path}})
}

fn head(stream: impl std::io::Read) -> Vec<String> {
    BufReader::new(stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect()
}

#[test]
fn the_workload_gets_only_the_declared_request_and_the_caller_only_the_verdict() {
    let workload = Backend::manual();
    let mut probe = get(&workload, "health?deep=1");
    probe["httpGet"]["httpHeaders"] = json!([
        {"name": "X-Token", "value": "a,b"}, {"name": "X-Token", "value": "c"}, {"name": "Accept", "value": ""},
    ]);
    let setup = Setup::start(&workload, &[("app/readiness", probe)]);
    for line in ["GET /health", "GET /", "GET /app/readiness/", "GET /app/readiness?a", "POST /app/readiness"]
    {
        setup.ask(&format!("{line} HTTP/1.1\r\n\r\n")).expect("HTTP/1.1 404");
    }
    workload.assert_not_dialled();

    for (status, verdict) in [("204 Secret", "200 OK"), ("401 Secret", "503 Service Unavailable")] {
        let kubelet =
            setup.ask("GET /app/readiness HTTP/1.1\r\nHost: admin\r\nX-Token: mine\r\nCookie: a\r\n\r\n");
        let served = workload.accept();
        let mut request = head(&served.stream);
        request.sort();
        let host = format!("Host: {}:{}", setup.address.ip(), workload.address.port());
        let agent = "User-Agent: kube-probe/snigate";
        let expected =
            ["Connection: close", "GET /health?deep=1 HTTP/1.1", &host, agent, "X-Token: a,b", "X-Token: c"];
        assert_eq!(request, expected);
        served.send(format!("HTTP/1.1 {status}\r\nSet-Cookie: Secret\r\nContent-Length: 6\r\n\r\nSecret"));
        let answer = String::from_utf8(kubelet.rest().0).unwrap();
        assert!(answer.starts_with(&format!("HTTP/1.1 {verdict}\r\n")), "{answer}");
        assert!(answer.ends_with("\r\n\r\n") && !answer.contains("Secret"), "{answer}");
    }
    wait_until("the cause", || setup.sidecar.process.stderr().contains("GET /health answered 401"));
}

#[test]
fn statuses_and_redirects_are_judged_as_the_kubelet_does() {
    let address = free_address();
    let elsewhere = Backend::manual();
    let secure = tls::backend_with_head(tls::Authority::generate().server("a.test"), "500 No", "");
    let away = format!("302 Found\r\nLocation: http://{}/", elsewhere.address);
    let to_tls = format!("308 Moved\r\nLocation: https://{}:{}/", address.ip(), secure.address.port());
    let workload = Backend::scripted(move |peer| {
        let request = head(&peer.stream);
        let is_named = request.contains(&"Host: api.test".to_owned());
        let status = match request[0].split(' ').nth(1).unwrap() {
            "/ok" | "/cut" => "200 OK",
            "/named" if is_named => "200 OK",
            "/unchanged" => "304 Not Modified",
            "/to-ok" => "301 Moved\r\nLocation: ok",
            "/to-named" => "302 Found\r\nLocation: /named",
            "/to-failing" => "302 Found\r\nLocation: /failing",
            "/loop" => "307 Again\r\nLocation: /loop",
            "/away" => &away,
            "/to-tls" => &to_tls,
            _ => "500 No",
        };
        let length = if request[0].contains("/cut") { 9 } else { 0 };
        peer.try_send(format!("HTTP/1.1 {status}\r\nContent-Length: {length}\r\n\r\n"));
    });
    let passing = ["ok", "unchanged", "to-ok", "to-named", "away"];
    let failing = ["failing", "to-failing", "loop", "cut", "to-tls"];
    let probe = |name| {
        let mut probe = get(&workload, name);
        probe["httpGet"]["httpHeaders"] = json!([{"name": "host", "value": "api.test"}]);
        (name, probe)
    };
    let setup = Setup::start_at(address, &workload, &[passing.map(probe), failing.map(probe)].concat(), &[]);
    assert_eq!(passing.map(|name| setup.verdict(name)), [200; 5]);
    assert_eq!(failing.map(|name| setup.verdict(name)), [503; 5]);
    elsewhere.assert_not_dialled();
}

#[test]
fn https_takes_any_certificate_and_a_body_that_ends_without_close_notify() {
    let config = Arc::new(tls::Authority::generate().server("other.test"));
    let workload = Backend::scripted(move |peer| {
        let mut stream = StreamOwned::new(ServerConnection::new(config.clone()).unwrap(), peer.stream);
        head(&mut stream);
        let _ = stream.write_all(b"HTTP/1.0 200 OK\r\n\r\nok");
    });
    let mut secure = get(&workload, "/");
    secure["httpGet"]["scheme"] = "HTTPS".into();
    let setup = Setup::start(&workload, &[("secure", secure), ("plain", get(&workload, "/"))]);
    assert_eq!(["secure", "plain"].map(|name| setup.verdict(name)), [200, 503]);
}

#[test]
fn a_tcp_probe_passes_while_the_port_is_open_on_loopback_or_at_the_pods_address() {
    let workload = Backend::listen(([127, 0, 0, 1], free_address().port()).into(), 16);
    let other = Backend::listen(free_address(), 16);
    let tcp = |backend: &Backend| json!({"tcpSocket": {"port": backend.address.port()}});
    let setup = Setup::start(&workload, &[("workload", tcp(&workload)), ("other", tcp(&other))]);
    assert_eq!(["workload", "other"].map(|name| setup.verdict(name)), [200; 2]);
    workload.accept().expect_hang_up();
    drop(workload);
    assert_eq!(["workload", "other"].map(|name| setup.verdict(name)), [503, 200]);
}

/// A gRPC health service, for which the server as a whole and a service with a long name are `SERVING`.
fn serve_grpc(stream: TcpStream) {
    let answer = async |request: Request<Incoming>| {
        assert_eq!(request.uri().path(), "/grpc.health.v1.Health/Check");
        let (message, status): (&[u8], _) = match &request.into_body().collect().await.unwrap().to_bytes()[..]
        {
            [0, 0, 0, 0, 2, 0x0a, 0] | [0, 0, 0, 0, 203, 0x0a, 0xc8, 1, ..] => (&[0, 0, 0, 0, 2, 8, 1], "0"),
            b"\0\0\0\0\x06\x0a\x04down" => (&[0, 0, 0, 0, 2, 8, 2], "0"),
            _ => (&[0, 0, 0, 0, 2, 8, 1], "5"),
        };
        let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), status.parse().unwrap())]);
        let body = Full::new(Bytes::from(message)).with_trailers(std::future::ready(Some(Ok(trailers))));
        Ok::<_, Infallible>(hyper::Response::new(body))
    };
    stream.set_nonblocking(true).unwrap();
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let stream = TokioIo::new(tokio::net::TcpStream::from_std(stream).unwrap());
        let _ = http2::Builder::new(TokioExecutor::new()).serve_connection(stream, service_fn(answer)).await;
    });
}

#[test]
fn a_grpc_probe_passes_only_for_a_service_that_is_serving() {
    let workload = Backend::scripted(|peer| serve_grpc(peer.stream));
    let plain = plain_workload();
    let grpc = |backend: &Backend, service: Option<&str>| json!({"grpc": {"port": backend.address.port(), "service": service}});
    let probes = [
        ("server", grpc(&workload, None)),
        ("long", grpc(&workload, Some(&"a".repeat(200)))),
        ("down", grpc(&workload, Some("down"))),
        ("unknown", grpc(&workload, Some("unknown"))),
        ("plain", grpc(&plain, None)),
    ];
    let setup = Setup::start(&workload, &probes);
    assert_eq!(probes.map(|(name, _)| setup.verdict(name)), [200, 200, 503, 503, 503]);
}

#[test]
fn a_silent_workload_fails_at_the_timeout_and_is_let_go() {
    let workload = Backend::manual();
    let mut probes =
        [("http", get(&workload, "/")), ("grpc", json!({"grpc": {"port": workload.address.port()}}))];
    for (_, probe) in &mut probes {
        probe["timeoutSeconds"] = 1.into();
    }
    let setup = Setup::start(&workload, &probes);
    for (name, _) in probes {
        let kubelet = setup.ask(&format!("GET /{name} HTTP/1.1\r\n\r\n"));
        let served = workload.accept();
        kubelet.expect("HTTP/1.1 503");
        assert!(!served.rest().0.is_empty());
    }
}

#[test]
fn callers_share_one_check_and_silent_ones_keep_no_probe_out() {
    let workload = Backend::manual();
    let setup = Setup::start(&workload, &[("live", get(&workload, "/"))]);
    let _silent: Vec<_> = (0..150).map(|_| Peer::connect(setup.address)).collect();
    let callers: Vec<_> = (0..20).map(|_| setup.ask("GET /live HTTP/1.1\r\n\r\n")).collect();
    // Requests are read in order, so the callers' have been by the time that this one is answered.
    assert_eq!(setup.verdict("other"), 404);
    let served = workload.accept();
    head(&served.stream);
    served.send("HTTP/1.1 204 OK\r\n\r\n");
    for caller in callers {
        caller.expect("HTTP/1.1 200");
    }
    workload.assert_not_dialled();
}

#[test]
fn a_workload_that_expects_a_proxy_header_gets_one_at_that_port_alone() {
    let workload = Backend::manual();
    let other = Backend::manual();
    let probes = [("workload", get(&workload, "/")), ("other", get(&other, "/"))];
    let setup = Setup::start_at(free_address(), &workload, &probes, &["--send-proxy-protocol"]);
    let _kubelets = probes.map(|(name, _)| setup.ask(&format!("GET /{name} HTTP/1.1\r\n\r\n")));
    workload.accept().expect("\r\n\r\n\0\r\nQUIT\n");
    other.accept().expect("GET / ");
}

#[test]
fn a_probe_that_cannot_be_carried_out_is_refused_at_the_start() {
    let start = |probes: &[&str]| {
        let mut command = snigate();
        command.args(["sidecar", "--forward=:1", "--cert-dir=none", &format!("--listen={}", free_address())]);
        command.arg(format!("--probe-listen={}", free_address()));
        run(command.args(probes.iter().map(|probe| format!("--probe={probe}"))))
    };
    for (probe, why) in [
        ("ready", "write it as in"),
        (r#"a b={"tcpSocket":{"port":1}}"#, "its name starts with"),
        (r#"a={"tcpSocket":{"port":1,"host":"localhost"}}"#, "unknown field `host`"),
        (r#"a={"tcpSocket":{"port":0}}"#, "nonzero"),
        (r#"a={"exec":{"command":["true"]}}"#, "unknown variant `exec`"),
        (r#"a={"tcpSocket":{"port":1},"grpc":{"port":1}}"#, "write one of"),
        (r#"a={"tcpSocket":{"port":1},"timeoutSeconds":0}"#, "from 1"),
        (r#"a={"httpGet":{"port":1,"httpHeaders":[{"name":"A","value":"b\r\nC: d"}]}}"#, "can't be sent"),
    ] {
        start(&[probe]).exits(2).says(why);
    }
    start(&[r#"a={"tcpSocket":{"port":1}}"#; 2]).exits(1).says("two probes are named `a`");
    start(&[]).exits(2).says("--probe");
}
