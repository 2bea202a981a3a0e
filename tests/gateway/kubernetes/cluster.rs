//! A real control plane, with the chart installed, in a network namespace of its own.
//!
//! It needs `etcd`, `kube-apiserver`, `kube-controller-manager`, `kubectl` and `helm` on the path, and the
//! Gateway API CRDs in the folder `SNIGATE_GATEWAY_API`.

// By path, since the benchmark includes this file by path.
#[path = "objects.rs"]
mod objects;

use std::env;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

pub use self::objects::*;
use crate::harness::*;

pub const DEPLOY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/kubernetes");
pub const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/helm/snigate");
/// What scenarios start from.
pub const VALUES: &str = "domains.enabled=true";
const SERVER: &str = "https://127.0.0.1:6443";
/// For the API server to start, or a Lease to run out.
const LONG_PATIENCE: Duration = Duration::from_secs(120);

#[track_caller]
pub fn wait_long(what: &str, mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < LONG_PATIENCE, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(200));
    }
}

pub struct Cluster {
    api_server: Option<Process>,
    others: Vec<Process>,
    /// The folder with the kubeconfigs, `admin` and one for each installation.
    pub home: PathBuf,
    /// Where commands run.
    pub folder: Folder,
}

impl Cluster {
    pub fn start() -> Self {
        Self::start_with("SNIGATE_GATEWAY_API")
    }

    /// `crds` is the variable that names the folder of Gateway API's CRDs.
    pub fn start_with(crds: &str) -> Self {
        let mut cluster = Self::empty();
        cluster.add_crds(crds);
        cluster.kubectl("create namespace snigate-system").exits(0);
        cluster.install("snigate", VALUES);
        let manager = "kube-controller-manager --kubeconfig=admin --leader-elect=false --secure-port=0 \
                       --controllers=garbage-collector-controller,namespace-controller";
        cluster.others.push(Process::spawn(&mut cluster.command(manager)));
        cluster
    }

    /// With no CRD and no chart.
    pub fn empty() -> Self {
        let folder = Folder::empty();
        let mut cluster = Self { api_server: None, others: Vec::new(), home: folder.path(""), folder };
        cluster.folder.write("tokens.csv", "admin-token,admin,1,\"system:masters\"\n");
        cluster.write_kubeconfig("admin", "admin-token");
        run(&mut cluster.command("openssl genrsa -out sa.key 2048")).exits(0);
        cluster.others.push(Process::spawn(&mut cluster.command("etcd --unsafe-no-fsync")));
        cluster.start_api_server();
        cluster
    }

    /// Adds ours, and those of Gateway API from the folder that the variable `crds` names.
    pub fn add_crds(&self, crds: &str) {
        let upstream = env::var(crds).expect(crds);
        let files = format!("-f {upstream} -f {DEPLOY}/crds.yaml -f {CHART}/crds");
        self.kubectl(&format!("apply --server-side --force-conflicts {files}")).exits(0);
        wait_until("the CRDs", || self.kubectl("wait --for=condition=Established crd --all").code == Some(0));
    }

    /// Applies the chart with these values, and gives the flags of its Deployment.
    /// `name` is the installation's, and that of the kubeconfig for its service account.
    pub fn install(&self, name: &str, values: &str) -> Vec<String> {
        let chart = run(&mut self.command(&format!(
            "helm template {name} {CHART} --namespace snigate-system --kube-version 1.34.0 --set {values}"
        )));
        self.folder.write("chart.yaml", &chart.exits(0).stdout);
        self.kubectl("apply --server-side --force-conflicts -f chart.yaml").exits(0);
        self.flags_of(name)
    }

    /// The flags of an installation's Deployment. The first call also makes the kubeconfig for its service account.
    pub fn flags_of(&self, name: &str) -> Vec<String> {
        if !self.home.join(name).exists() {
            let token =
                self.kubectl(&format!("create token {name} --duration 2h --namespace snigate-system"));
            self.write_kubeconfig(name, token.exits(0).stdout.trim());
        }
        let deployment = self.get("snigate-system", &format!("deployment/{name}"));
        let args: Vec<String> =
            serde_json::from_value(deployment["spec"]["template"]["spec"]["containers"][0]["args"].clone())
                .unwrap();
        args.into_iter().skip(2).collect()
    }

    /// A replica with the flags and the rights that the chart gives it for these values.
    pub fn installed(&self, number: u8, values: &str) -> Gateway {
        self.replica(number, &Vec::from_iter(self.install("snigate", values).iter().map(String::as_str)))
    }

    #[track_caller]
    pub fn wait_for_event(&self, name: &str, text: &str) {
        let command =
            format!("get events --all-namespaces --field-selector involvedObject.name={name},type=Warning");
        wait_until(&format!("an Event with {text:?}"), || self.kubectl(&command).stdout.contains(text));
    }

    /// The control plane that another process runs in this network namespace.
    pub fn join(home: PathBuf) -> Self {
        Self { api_server: None, others: Vec::new(), home, folder: Folder::empty() }
    }

    pub fn start_api_server(&mut self) {
        let server = "kube-apiserver --etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1 --advertise-address=127.0.0.1 \
                      --secure-port=6443 --endpoint-reconciler-type=none --cert-dir=certs --service-cluster-ip-range=10.96.0.0/16 \
                      --service-account-issuer=https://127.0.0.1:6443 --service-account-key-file=sa.key \
                      --service-account-signing-key-file=sa.key --token-auth-file=tokens.csv --authorization-mode=RBAC \
                      --enable-aggregator-routing --disable-admission-plugins=ServiceAccount";
        self.api_server = Some(Process::spawn(&mut self.command(server)));
        wait_long("the API server", || {
            is_listening(([127, 0, 0, 1], 6443).into()) && self.kubectl("get --raw /readyz").code == Some(0)
        });
    }

    pub fn kill_api_server(&mut self) {
        self.api_server.take().expect("an API server of the scenario's own");
    }

    pub fn kubectl(&self, args: &str) -> Output {
        let mut command = self.command(&format!("kubectl {args}"));
        run(command.env("KUBECONFIG", self.home.join("admin")).env("KUBECACHEDIR", self.home.join("cache")))
    }

    pub fn helm(&self, args: &str) -> Output {
        let mut command = self.command(&format!("helm {args}"));
        run(command.env("KUBECONFIG", self.home.join("admin")).env("HOME", self.folder.path("")))
    }

    #[track_caller]
    pub fn apply(&self, objects: &[Value]) {
        self.try_apply(objects).exits(0);
    }

    pub fn try_apply(&self, objects: &[Value]) -> Output {
        self.folder
            .write("objects.json", json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string());
        self.kubectl("apply --server-side --force-conflicts -f objects.json")
    }

    /// `object` is `kind/name`, and null if there is none.
    pub fn get(&self, namespace: &str, object: &str) -> Value {
        serde_json::from_str(
            &self.kubectl(&format!("get --namespace {namespace} {object} --output json")).stdout,
        )
        .unwrap_or_default()
    }

    /// A gateway under the chart's RBAC that binds Gateways' ports on 127.0.1.`number`. It may not be ready yet.
    pub fn spawn_replica(&self, number: u8, args: &[&str]) -> Gateway {
        let address = SocketAddr::from(([127, 0, 1, number], 443));
        let admin = free_address();
        let class = args.iter().find_map(|arg| arg.strip_prefix("--gateway-class="));
        // The benchmark can be given another build.
        let mut command = env::var_os("BENCHMARKED_BINARY").map_or_else(snigate, Command::new);
        command
            .env(
                "KUBECONFIG",
                self.home.join(class.map_or("snigate".to_owned(), |class| format!("snigate-{class}"))),
            )
            .env("HOSTNAME", format!("replica-{number}"))
            .current_dir(self.folder.path(""));
        command
            .args([
                "run",
                "--kubernetes",
                &format!("--gateway-address={}", address.ip()),
                &format!("--admin={admin}"),
            ])
            .args(args);
        let process = Process::spawn(&mut command);
        wait_until("the admin address", || is_listening(admin));
        Gateway { process, folder: Folder::empty(), address, admin }
    }

    pub fn replica(&self, number: u8, args: &[&str]) -> Gateway {
        let gateway = self.spawn_replica(number, args);
        wait_long("readiness", || gateway.status_of("/readyz") == 200);
        gateway
    }

    fn command(&self, line: &str) -> Command {
        let mut words = line.split_whitespace();
        let mut command = Command::new(words.next().unwrap());
        command.args(words).current_dir(self.folder.path(""));
        command
    }

    fn write_kubeconfig(&self, name: &str, token: &str) {
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "test",
            "clusters": [{"name": "test", "cluster": {"server": SERVER, "certificate-authority": self.home.join("certs/apiserver.crt")}}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": "snigate-system"}}],
        });
        std::fs::write(self.home.join(name), config.to_string()).unwrap();
    }
}
