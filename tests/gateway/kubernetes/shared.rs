//! Control planes that scenarios take turns on, since one is slow to start.
//!
//! A scenario's test runs in up to three processes. The test runner's only directs. It runs the test
//! again in new namespaces to host a control plane, unless one is there already, and once more
//! inside those namespaces to play the scenario. A host ends when its standard input closes, so
//! none outlives the runner.

use std::io::{self, BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};
use std::{env, thread};

use super::cluster::{Cluster, VALUES};
use crate::harness::{Output, namespace};

/// Set for the process that hosts a control plane.
const HOST: &str = "TEST_HOSTS_CLUSTER";
/// Set, to the cluster's folder, for the process that plays a scenario.
const HOME: &str = "TEST_CLUSTER_HOME";
/// What a host prints before the cluster's folder, once it is ready.
const READY: &str = "the cluster is in ";

/// A gateway watches every namespace, so a control plane holds one scenario at a time.
static HOSTS: [Mutex<Option<Host>>; 2] = [const { Mutex::new(None) }; 2];

/// A cluster with only the chart in it. `None` means that this process has done its part.
pub fn cluster() -> Option<Cluster> {
    if let Some(home) = env::var_os(HOME) {
        let cluster = Cluster::join(home.into());
        reset(&cluster);
        return Some(cluster);
    }
    if env::var_os(HOST).is_some() {
        host()
    } else {
        direct()
    }
    None
}

/// Namespaces stay, since deleting one takes seconds.
fn reset(cluster: &Cluster) {
    let kinds = "gateways,tlsroutes,referencegrants,domains,routes,services,endpointslices,secrets,leases,ingresses,events,\
                 listenerpolicies,routepolicies,backendpolicies,deployments";
    let ours = "metadata.namespace!=kube-system,metadata.name!=kubernetes";
    cluster
        .kubectl(&format!("delete {kinds} --all-namespaces --field-selector {ours} --wait=false"))
        .exits(0);
    cluster.kubectl("delete gatewayclasses,mutatingwebhookconfigurations --all --wait=false").exits(0);
    cluster.install("snigate", VALUES);
}

fn host() {
    let cluster = Cluster::start();
    println!("{READY}{}", cluster.home.display());
    io::copy(&mut io::stdin(), &mut io::sink()).unwrap();
}

fn direct() {
    static WAITERS: AtomicUsize = AtomicUsize::new(0);
    let mut slot = HOSTS.iter().find_map(|slot| slot.try_lock().ok()).unwrap_or_else(|| {
        let slot = &HOSTS[WAITERS.fetch_add(1, Ordering::Relaxed) % HOSTS.len()];
        slot.lock().unwrap_or_else(PoisonError::into_inner)
    });
    let host = slot.take().unwrap_or_else(Host::start);
    let output = host.play();
    // A scenario that failed may have left the cluster in any state.
    *slot = (output.code == Some(0)).then_some(host);
    drop(slot);
    output.exits(0).prints("1 passed");
}

struct Host {
    process: Child,
    home: String,
}

impl Host {
    fn start() -> Self {
        let mut command = namespace::rerun().expect("a process outside the namespaces");
        only_this_test(&mut command).arg("--nocapture").env(HOST, "1");
        let process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut host = Self { process, home: String::new() };
        let mut lines = BufReader::new(host.process.stdout.as_mut().unwrap()).lines().map_while(Result::ok);
        let home = lines.find_map(|line| Some(line.split_once(READY)?.1.to_owned()));
        host.home = home.expect("a control plane");
        host
    }

    fn play(&self) -> Output {
        let mut command = Command::new("nsenter");
        command.args([
            "--user",
            "--net",
            "--preserve-credentials",
            &format!("--target={}", self.process.id()),
        ]);
        command.arg(env::current_exe().unwrap()).env(HOME, &self.home);
        let ended = only_this_test(&mut command).output().unwrap();
        let [stdout, stderr] =
            [ended.stdout, ended.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        // `Output` would cut a failing scenario's logs short.
        print!("{stdout}");
        Output { code: ended.status.code(), stdout, stderr }
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        // This closes its standard input first.
        let _ = self.process.wait();
    }
}

fn only_this_test(command: &mut Command) -> &mut Command {
    command.args(["--ignored", "--exact"]).args(thread::current().name())
}
