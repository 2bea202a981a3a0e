//! A reload keeps what an edit doesn't bear on, and still comes to just what a start does.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::Arc;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use super::served::{Served, seeds};
use crate::domain::store::ClaimRecord;
use crate::manifest::diagnostic::Diagnostic;
use crate::route::{CompiledAction, Table};
use crate::source::files::OnError;

const FILES: usize = 10;
const BACKENDS: [&str; 6] = ["b0", "b1", "b2", "b3", "b4", "b5"];
/// A part of each message that the edits must bring about, in a reload that had a cache.
const FINDINGS: [&str; 11] = [
    "can still reach",
    "both match",
    "duplicate TlsRoute",
    "duplicate DeploymentConfig",
    "there is no DeploymentConfig",
    "is not among the `ports`",
    "the gateway's own listener",
    "names no ingress",
    "is not allowed",
    "takes no plain HTTP",
    "invalid YAML",
];

fn manifest(kind: &str, metadata: Value, spec: Value) -> Value {
    let version = if kind == "HostMap" { "snigate.io/v1alpha1" } else { "lowops.manifests.v1" };
    json!({"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec})
}

/// Adds each of the `optional` fields with these odds.
fn with_some(mut fields: Value, optional: Value, odds: f64, rng: &mut StdRng) -> Value {
    for (key, value) in optional.as_object().unwrap().iter().filter(|_| rng.random_bool(odds)) {
        fields[key] = value.clone();
    }
    fields
}

fn backend(name: &str, rng: &mut StdRng) -> Value {
    let endpoint = match rng.random_range(0..20) {
        0 => "127.0.0.1:443".to_owned(),
        1 => "$sni:8443".to_owned(),
        _ => format!("192.0.2.{}:8443", rng.random_range(1..12)),
    };
    let optional = json!({"ports": {"8443": "tls"}, "quic": true, "checksHost": true, "checksClient": true, "connectTimeout": "1s"});
    manifest(
        "DeploymentConfig",
        json!({"name": name}),
        with_some(json!({"endpoints": endpoint}), optional, 0.2, rng),
    )
}

fn host(rng: &mut StdRng) -> String {
    if rng.random_bool(0.1) { "*.test".to_owned() } else { format!("h{}.test", rng.random_range(0..40)) }
}

fn rule(rng: &mut StdRng) -> Value {
    let names =
        if rng.random_bool(0.05) { json!({"sniRegex": "h1.*"}) } else { json!({"sniHost": host(rng)}) };
    let optional = json!({"alpn": (["h2", "h3", "x"].choose(rng)), "client": "10.1.0.0/16"});
    let condition = with_some(names, optional, 0.1, rng);
    let optional = json!({"port": ([8443, 9443].choose(rng)), "weight": 7});
    let destination = with_some(json!({"deploymentConfig": BACKENDS.choose(rng)}), optional, 0.15, rng);
    let optional = json!({"allow": "10.0.0.0/8", "httpPort": 8080, "idleTimeout": "9s"});
    json!({"matches": condition, "action": with_some(json!({"destinations": destination}), optional, 0.15, rng)})
}

fn ingress(kind: &str, name: &str, port: u16, rng: &mut StdRng) -> Value {
    let optional = json!({
        "httpListen": format!(":{}", port + 1), "quic": true, "extraAlpn": "x", "idleTimeout": "7s",
        "nonTls": {"deploymentConfig": BACKENDS.choose(rng)},
    });
    let spec = with_some(json!({"listen": format!(":{port}")}), optional, 0.3, rng);
    manifest(kind, json!({"name": name}), with_some(spec, json!({"allow": "10.0.0.0/8"}), 0.15, rng))
}

/// A manifest of the kind and the name of `like`, or of any.
fn random_manifest(like: Option<&Value>, rng: &mut StdRng) -> Value {
    let kinds = ["HostMap", "PublicIngress", "PrivateIngress", "DeploymentConfig", "DeploymentConfig"];
    let any_kind = if rng.random_bool(0.6) { "TlsRoute" } else { kinds.choose(rng).unwrap() };
    let optional = json!({"namespace": "a", "private-ingress": "office"});
    let metadata = with_some(json!({"name": format!("r{}", rng.random_range(0..30))}), optional, 0.2, rng);
    let mut new = match like.map_or(any_kind, |like| like["kind"].as_str().unwrap()) {
        "TlsRoute" => {
            let rules = Vec::from_iter((0..rng.random_range(1..3)).map(|_| rule(rng)));
            manifest("TlsRoute", metadata, json!({"rules": rules}))
        }
        "HostMap" => manifest("HostMap", metadata, json!({"hosts": {host(rng): "192.0.2.1:8443"}})),
        "PublicIngress" => ingress("PublicIngress", "default", 443, rng),
        "PrivateIngress" => ingress("PrivateIngress", "office", 1443, rng),
        _ => {
            // In a narrower scope, it takes references away from a backend in another file.
            let mut backend = backend(BACKENDS.choose(rng).unwrap(), rng);
            backend["metadata"] = with_some(backend["metadata"].take(), json!({"namespace": "a"}), 0.8, rng);
            backend
        }
    };
    if let Some(like) = like {
        new["metadata"] = like["metadata"].clone();
    }
    new
}

/// The manifests of each file. `null` stands for a syntax error.
#[derive(Clone)]
struct Folder([Vec<Value>; FILES]);

impl Folder {
    fn new() -> Self {
        let mut files: [Vec<Value>; FILES] = Default::default();
        for (at, name) in BACKENDS.into_iter().enumerate() {
            let spec = json!({"endpoints": format!("192.0.2.{}:8443", at + 1)});
            files[at].push(manifest("DeploymentConfig", json!({"name": name}), spec));
        }
        Self(files)
    }

    fn edit(&mut self, rng: &mut StdRng) {
        let file = &mut self.0[rng.random_range(0..FILES)];
        let at = rng.random_range(0..file.len().max(1));
        match (rng.random_range(0..20), file.get(at).filter(|old| !old.is_null())) {
            (0, _) => file.push(Value::Null),
            (1, _) => file.clear(),
            (2..4, Some(_)) => drop(file.remove(at)),
            (4..6, Some(_)) => {
                let moved = file.remove(at);
                self.0[rng.random_range(0..FILES)].push(moved);
            }
            (6..12, Some(old)) => file[at] = random_manifest(Some(old), rng),
            _ => file.push(random_manifest(None, rng)),
        }
    }

    fn save(&self, folder: &Path) {
        for (number, manifests) in self.0.iter().enumerate() {
            let document =
                |it: &Value| if it.is_null() { "---\n[\n".to_owned() } else { format!("---\n{it}\n") };
            // The last line keeps a file from looking cut short, which only a reload would refuse.
            let text = manifests.iter().map(document).collect::<String>() + "# end\n";
            let path = folder.join(format!("{number}.yaml"));
            if manifests.is_empty() {
                let _ = fs::remove_file(path);
            } else if !fs::read(&path).is_ok_and(|old| old == text.as_bytes()) {
                fs::write(folder.join(".draft"), &text).unwrap();
                fs::rename(folder.join(".draft"), path).unwrap();
            }
        }
    }
}

/// All that a connection meets in each compiled action.
fn compiled(table: &Table) -> Vec<String> {
    let describe = |action: &Arc<CompiledAction>| {
        let CompiledAction { route, scope, idle_timeout, target, http } = &**action;
        let backends = Vec::from_iter(target.backends().iter().map(|to| {
            let members = to.pool.members.load();
            let addresses =
                Vec::from_iter(members.list.iter().map(|member| member.endpoint.addr.to_string()));
            (&to.pool.spec.backend, to.weight, members.written.clone(), addresses)
        }));
        format!(
            "{:?}",
            (&route.ingress, &route.route, scope.rule, &scope.guards, idle_timeout, http, backends)
        )
    };
    table.actions.by_route.iter().flatten().map(describe).collect()
}

fn play(seed: u64, on_error: OnError, tally: &mut BTreeMap<&'static str, usize>) {
    let rng = &mut StdRng::seed_from_u64(seed);
    let dir = tempfile::tempdir().unwrap();
    let start = || Served::start(dir.path(), on_error, &ClaimRecord::default());
    let mut folder = Folder::new();
    let mut last_good = folder.clone();
    let mut served = start();
    folder.save(dir.path());
    served.reload().unwrap();
    for step in 0..100 {
        let context = format!("seed {seed}, step {step}");
        for _ in 0..rng.random_range(1..3) {
            folder.edit(rng);
        }
        folder.save(dir.path());
        let mut started = start();
        let reloaded = served.reload().map(|_| served.diagnostics.clone()).map_err(|refusal| refusal.0);
        if on_error == OnError::Refuse || (reloaded.is_ok() && !served.has_skipped) {
            let fresh = started.reload().map(|_| started.diagnostics.clone()).map_err(|refusal| refusal.0);
            assert_eq!(reloaded, fresh, "{context}");
        } else {
            // What is skipped depends on what was served before, so only the table can be built afresh.
            started.compile_like(&served);
        }
        if reloaded.is_ok() {
            assert_eq!(served.table.routing, started.table.routing, "{context}");
            assert_eq!(compiled(&served.table), compiled(&started.table), "{context}");
            *tally.entry("files kept").or_default() += served.kept_and_redone[0];
            *tally.entry("files lowered again").or_default() += served.kept_and_redone[1];
            *tally.entry("loads with a skipped file").or_default() += usize::from(served.has_skipped);
        }
        let (Ok(found) | Err(found)) = &reloaded;
        for part in FINDINGS {
            let has_part = |found: &Diagnostic| found.message.contains(part);
            *tally.entry(part).or_default() += usize::from(found.iter().any(has_part));
        }
        if reloaded.is_ok() && !served.has_skipped {
            last_good = folder.clone();
        } else if rng.random_bool(0.8) {
            folder = last_good.clone();
        }
    }
}

#[tokio::test]
async fn a_reload_comes_to_what_a_start_does_after_any_edits() {
    let mut tally = BTreeMap::new();
    for seed in 0..seeds(6) {
        play(seed, OnError::Refuse, &mut tally);
        play(seed, OnError::Skip, &mut tally);
    }
    assert!(tally.values().all(|count| *count > 2), "the cases were too easy: {tally:?}");
    assert!(tally["files kept"] > tally["files lowered again"], "the cache was hardly used: {tally:?}");
}

#[tokio::test]
async fn an_edit_lowers_only_the_files_that_it_bears_on() {
    let route = |name: &str, backend: &str, allow: &str| {
        let action = json!({"destinations": {"deploymentConfig": backend}, "allow": allow});
        let rule = json!({"matches": {"sniHost": format!("{name}.test")}, "action": action});
        manifest("TlsRoute", json!({"name": name}), json!({"rules": rule}))
    };
    for on_error in [OnError::Refuse, OnError::Skip] {
        let dir = tempfile::tempdir().unwrap();
        let mut folder = Folder::new();
        folder.0[6].push(route("x", "b0", "10.0.0.0/8"));
        folder.0[7].push(route("y", "b1", "10.1.0.0/16"));
        folder.0[8].push(route("z", "b1", "10.1.0.0/16"));
        let mut served = Served::start(dir.path(), on_error, &ClaimRecord::default());
        let reload = |served: &mut Served, folder: &Folder| {
            folder.save(dir.path());
            served.reload().ok().filter(|_| !served.has_skipped).map(|_| served.kept_and_redone)
        };
        assert_eq!(reload(&mut served, &folder), Some([0, 0]));
        let action_of_x = served.table.actions.by_route[0][0].clone();

        folder.0[8][0] = route("zz", "b1", "10.1.0.0/16");
        assert_eq!(reload(&mut served, &folder), Some([2, 0]));
        assert!(Arc::ptr_eq(&action_of_x, &served.table.actions.by_route[0][0]));

        folder.0[1][0]["spec"]["quic"] = true.into();
        assert_eq!(reload(&mut served, &folder), Some([1, 2]));

        folder.0[9].push(manifest("PublicIngress", json!({"name": "default"}), json!({})));
        assert_eq!(reload(&mut served, &folder), Some([0, 3]));

        // An endpoint that moves makes a side door between two files that nobody has edited.
        folder.0[1][0]["spec"]["endpoints"] = folder.0[0][0]["spec"]["endpoints"].clone();
        assert_eq!(reload(&mut served, &folder), None);
    }
}
