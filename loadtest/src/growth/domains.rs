//! How soon many Domains on the built-in CA have their certificates, and what they cost afterwards.

use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use anyhow::{Context, Result, ensure};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};

use super::{Bench, MIB};
use crate::contender::gateway;
use crate::contender::process::{self, Process};
use crate::host::usage::Family;
use crate::wire::tls::provider;

const NAMESPACE: &str = "load";
const PATIENCE: Duration = Duration::from_secs(300);
/// Each look costs the gateway a whole `/status`.
const POLL: Duration = Duration::from_millis(500);
/// By then the gateway has gone once round the folders that it has just written.
const SETTLE: Duration = Duration::from_secs(12);

pub fn issue_and_watch(bench: &Bench, count: usize, watch: Duration) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let config = folder.path().join("domains.json");
    let state = folder.path().join("state");
    let workload = start_workload(StoredPairs(state.join("certificates").join(NAMESPACE)))?;
    fs::write(&config, manifests(count, workload).to_string())?;

    let [listen, admin] = process::free_addresses()?;
    let mut command = Process::command(&bench.program, bench.core)?;
    command.args(["run", "--builtin-ca", "--workers=1"]);
    command.args([format!("--listen={listen}"), format!("--admin={admin}")]);
    command.arg("--config").arg(config).arg("--state-dir").arg(state);
    gateway::remove_variables(&mut command, &["SNIGATE_"]);
    let started = Instant::now();
    let is_ready = || gateway::get(admin, "/readyz").is_ok_and(|body| body.is_some());
    let process = Process::start(command, folder.path(), is_ready)?;

    println!("{count} Domains on the built-in CA");
    for (label, field) in [("all have certificates", "certIssued"), ("all are Ready", "domainReady")] {
        while domains_with(admin, field)? < count {
            ensure!(started.elapsed() < PATIENCE, "not {label} after {PATIENCE:?}{}", process.last_words());
            thread::sleep(POLL);
        }
        println!("  {label:<23} {:.1?} after the start", started.elapsed());
    }

    thread::sleep(SETTLE);
    let family = Family::of(process.id());
    let before = family.cpu()?;
    thread::sleep(watch);
    let spent = family.cpu()?.since(&before);
    ensure!(domains_with(admin, "domainReady")? == count, "some are no longer Ready{}", process.last_words());
    let share = 100.0 * spent.div_duration_f64(watch);
    println!("  {:<23} {share:.2}% of a core ({spent:.1?} in {watch:?})", "settled");
    println!("  {:<23} {:.1} MiB", "resident", family.footprint()?.resident_bytes as f64 / MIB);
    Ok(())
}

/// How many Domains have `field` of their status true.
fn domains_with(admin: SocketAddr, field: &str) -> Result<usize> {
    let status: Value = serde_json::from_str(&gateway::get(admin, "/status")?.context("no status")?)?;
    let domains = status["domains"].as_array().context("the status lists no Domains")?;
    Ok(domains.iter().filter(|domain| domain["status"][field] == true).count())
}

/// Each Domain is named as the first label of its host.
fn manifests(count: usize, workload: SocketAddr) -> Value {
    let manifest = |version: &str, kind: &str, name: &str, spec: Value| {
        let metadata = json!({"name": name, "namespace": NAMESPACE});
        json!({"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec})
    };
    let one = |number| {
        let name = format!("d{number}");
        let host = format!("d{number}.load.test");
        let domain = json!({"host": host, "routeRef": {"name": name}, "tlsStrategy": "custom"});
        let route = json!({"host": host, "serviceUnitRef": {"name": name}});
        let networks = "networks.blanketops.dev/v1alpha1";
        [
            manifest(networks, "Domain", &name, json!({"contract": domain})),
            manifest(networks, "Route", &name, json!({"contract": route})),
            manifest("lowops.manifests.v1", "DeploymentConfig", &name, json!({"endpoints": [workload]})),
        ]
    };
    (0..count).flat_map(one).collect()
}

/// A TLS server for all the hosts. Only probes come, so it takes one connection at a time.
fn start_workload(pairs: StoredPairs) -> Result<SocketAddr> {
    let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let config = Arc::new(builder.with_no_client_auth().with_cert_resolver(Arc::new(pairs)));
    let listener = TcpListener::bind(("127.0.0.1", 0))?;
    let address = listener.local_addr()?;
    let serve = move |stream: std::net::TcpStream| -> Result<u64> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(Duration::from_secs(5)))?;
        Ok(io::copy(&mut StreamOwned::new(ServerConnection::new(config.clone())?, stream), &mut io::sink())?)
    };
    // A handshake that fails shows in its Domain's status.
    thread::spawn(move || listener.incoming().flatten().for_each(|stream| drop(serve(stream))));
    Ok(address)
}

/// The folder with a folder for each Domain.
#[derive(Debug)]
struct StoredPairs(PathBuf);

impl ResolvesServerCert for StoredPairs {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let folder = self.0.join(hello.server_name()?.split('.').next()?);
        let certificate = CertificateDer::from_pem_file(folder.join("tls.crt")).ok()?;
        let key = PrivateKeyDer::from_pem_file(folder.join("tls.key")).ok()?;
        CertifiedKey::from_der(vec![certificate], key, &provider()).ok().map(Arc::new)
    }
}
