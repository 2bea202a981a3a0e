//! The definitions of Route, Domain and the policies, and the Secrets that hold the state.

use serde_json::{Value, json};

use super::data::{self, Facts};
use super::fixture::{Acme, assert_reused_or_renewed, read, sha256};
use crate::harness::*;
use crate::kubernetes::cluster::{Cluster, edge, listener, object, pod_address, service};

fn word(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn add_fields(facts: &mut Facts, kind: &str, path: &str, schema: &Value) {
    let schema = schema.get("items").unwrap_or(schema);
    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        let mut words = vec![word(&field["type"])];
        words.extend(
            items(&schema["required"]).all(|required| required != name).then(|| "optional".to_owned()),
        );
        words.extend(items(&field["enum"]).map(|value| format!("={}", word(value))));
        let path = format!("{path}.{name}");
        add_fields(facts, kind, &path, field);
        facts.insert((kind.to_owned(), path), words);
    }
}

#[test]
fn the_definitions_keep_their_fields() {
    let mut facts = Facts::new();
    let printed = |args: &[&str]| data::documents(&run(snigate().args(args)).exits(0).stdout);
    for definition in [printed(&["crds"]), printed(&["crds", "--policies"])].concat() {
        let spec = &definition["spec"];
        let kind = word(&definition["spec"]["names"]["kind"]);
        for version in items(&spec["versions"]).filter(|version| version["served"] == true) {
            let mut words = vec![word(&definition["metadata"]["name"]), word(&spec["scope"])];
            words.extend(
                version["subresources"].as_object().into_iter().flatten().map(|(name, _)| format!("/{name}")),
            );
            words.extend(items(&version["additionalPrinterColumns"]).map(|column| word(&column["name"])));
            facts.insert((kind.clone(), word(&version["name"])), words);
            add_fields(&mut facts, &kind, &word(&version["name"]), &version["schema"]["openAPIV3Schema"]);
        }
    }
    data::assert_facts("crds.txt", &facts);
}

/// A Domain in `dev`, its Route and its Service.
fn domain(name: &str, host: &str, strategy: &str) -> Vec<Value> {
    let full_name = format!("dev/{name}");
    let reference = json!({"name": name});
    let mtls = json!({"enforced": strategy == "platform"});
    let contract = json!({"host": host, "routeRef": reference, "tlsStrategy": strategy, "mtls": mtls});
    let route = object("Route", &full_name, json!({"contract": {"host": host, "serviceUnitRef": reference}}));
    let domain = object("Domain", &full_name, json!({"contract": contract}));
    [service(&full_name, pod_address()), [route, domain]].concat()
}

/// One key of the Secret `NAMESPACE/NAME`.
fn content(cluster: &Cluster, secret: &str, key: &str) -> String {
    let (namespace, name) = secret.split_once('/').unwrap();
    cluster.folder.write("template", format!("{{{{index .data {key:?} | base64decode}}}}"));
    let get = format!("get --namespace {namespace} secret/{name} --output go-template-file=template");
    cluster.kubectl(&get).exits(0).stdout.clone()
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs and a network namespace"]
fn the_secrets_open_whole_and_new_ones_are_alike() {
    if !is_isolated() {
        return;
    }
    let cluster = Cluster::start();
    let acme = Acme::start();
    let state = acme.unpack(2020);
    let note = sha256("the Secret dev/refused-tls")[..32].to_owned();
    let format = data::value("secrets.yaml", &[("account", acme.id()), ("note", note)]);
    let secret = |entry: &Value| {
        let mut secret = object("Secret", &word(&entry["name"]), Value::Null);
        secret["metadata"]["labels"] = format["labels"].clone();
        secret["type"] = entry["type"].clone();
        secret
    };
    let mut objects = vec![object("Namespace", "dev", Value::Null), edge(&[listener("all", 443, None)])];
    for entry in items(&format["stored"]) {
        let mut secret = secret(entry);
        for key in items(&entry["keys"]).map(word) {
            let file = entry["file"].as_str().unwrap_or(&key);
            secret["stringData"][&key] = read(&state, &format!("{}/{file}", word(&entry["folder"]))).into();
        }
        objects.push(secret);
    }
    for name in ["api", "old", "new"] {
        objects.extend(domain(name, &format!("{name}.test"), "custom"));
    }
    objects.extend(domain("inner", "inner.dev.test", "platform"));
    objects.extend(domain("fresh", "fresh.dev.test", "platform"));
    cluster.apply(&objects);

    let mut gateway = cluster.replica(1, &["--builtin-ca", "--platform-domain=*.dev.test"]);
    for entry in items(&format["written"]) {
        let mut expected = secret(entry);
        let name = word(&entry["name"]);
        expected["data"] = items(&entry["keys"]).map(|key| (word(key), "<string>")).collect();
        let (namespace, short_name) = name.split_once('/').unwrap();
        data::wait_until_holds(&name, &expected, || cluster.get(namespace, &format!("secret/{short_name}")));
        assert_eq!(content(&cluster, &name, "ca.crt"), read(&state, "ca/ca.crt"));
    }
    for name in ["api", "old", "inner"] {
        data::wait_until_holds(name, &json!({"certIssued": true}), || gateway.domain(name));
    }
    for entry in items(&format["stored"]).filter(|entry| entry["builtin"] == true) {
        assert_reused_or_renewed(&word(&entry["folder"]), |key| {
            content(&cluster, &word(&entry["name"]), key)
        });
    }
    assert_eq!(content(&cluster, "snigate-system/snigate-ca", "ca.key"), read(&state, "ca/ca.key"));
    gateway.process.signal(Signal::TERM);
    gateway.process.wait();

    // The ACME account and the count of failed orders.
    cluster.kubectl("delete --namespace dev domains --all").exits(0);
    cluster.apply(&domain("refused", "refused.test", "custom"));
    let _gateway = cluster.replica(1, &[&acme.flags()[..], &["--acme-listen=127.0.1.1:80"]].concat());
    drop(acme.orders.accept());
    acme.accounts.assert_not_dialled();
    let records = items(&format["stored"]).find(|entry| entry["file"] == "attempts.json").unwrap();
    data::wait_until_holds("attempts.json", &json!({"failures": 2}), || {
        serde_json::from_str(&content(&cluster, &word(&records["name"]), &word(&records["keys"][0]))).unwrap()
    });
}
