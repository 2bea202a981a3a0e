//! A state folder that the release wrote opens whole.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use super::data;
use super::fixture::{self, Acme, Leaf, assert_reused_or_renewed, read};
use crate::harness::*;

const PAIRS: [&str; 5] = [
    "certificates/dev/api",
    "certificates/dev/own",
    "certificates/dev/old",
    "platform",
    "identities/dev/inner",
];

#[test]
fn the_ca_pairs_claims_and_deliveries_are_kept() {
    let folder = fixture::unpack();
    let released = fixture::unpack();
    let workload = plain_workload();
    let [api, own, old, inner] = [(); 4].map(|()| free_address());
    let manifests = yaml![
        // It would win the host by its name, but for the record.
        Domain::new("aaa", "api.test").at(free_address()),
        Domain::new("api", "api.test").at(api),
        Domain::new("own", "own.test").at(own),
        Domain::new("old", "old.test").at(old),
        Domain::new("inner", "inner.dev.test").with("tlsStrategy", "platform").enforced().at(inner),
        Domain::new("new", "new.test").at(free_address()),
        Domain::new("orphan", "orphan.test").alone(),
    ];
    folder.write(Folder::MAIN, manifests);
    folder.write("hook", "#!/bin/sh\necho \"$1\" >> handed-over\n");
    fs::set_permissions(folder.path("hook"), Permissions::from_mode(0o755)).unwrap();
    assert_eq!(folder.choice(&["api.test", "--state-dir", "state"]), "dev/api#0");
    assert_eq!(folder.choice(&["api.test", "--state-dir", "none"]), "dev/aaa#0");

    let gateway = Gateway::options()
        .builtin_ca()
        .args(&["--platform-domain", "*.dev.test", "--on-certificate", "./hook", "--log-format", "json"])
        .start_in(folder);
    let folder = &gateway.folder;
    let assert_pairs = || {
        for pair in PAIRS {
            assert_reused_or_renewed(pair, |file| read(folder, &format!("{pair}/{file}")));
        }
    };
    assert_pairs();

    let root = released.path("state/ca/ca.crt");
    let mtls = ["--client-ca", root.to_str().unwrap(), "--allow", "spiffe://cluster.local/ns/dev/*"];
    let sidecars = [
        Sidecar::start_at(api, &gateway.pair_folder("api"), &workload, &["--log-format", "json"]),
        Sidecar::start_at(own, &gateway.pair_folder("own"), &workload, &[]),
        Sidecar::start_at(old, &gateway.pair_folder("old"), &workload, &[]),
        Sidecar::start_at(inner, &folder.path("state/platform"), &workload, &mtls),
    ];
    let fetch = |host: &str, identity: &str| {
        tls::fetch(gateway.address, host, tls::verifying_client(&root, Some(&folder.path(identity))))
    };
    for (name, host) in
        [("api", "api.test"), ("own", "own.test"), ("old", "old.test"), ("inner", "inner.dev.test")]
    {
        gateway.wait_for_domain(name, "Ready", "");
        assert_eq!(fetch(host, "state/identities/dev/inner").as_deref(), Ok("hello"), "{host}");
    }
    folder.snigate(&["identity", "dev/billing", "--state-dir", "state", "--out", "billing"]).exits(0);
    assert_eq!(fetch("inner.dev.test", "billing").as_deref(), Ok("hello"));

    data::wait_until_holds("domains", &data::value("domains.yaml", &[]), || {
        gateway.json("/status")["domains"].take()
    });
    let expiry = Leaf::of(&gateway.certificate("api")).not_after;
    data::wait_for_metrics(&gateway, "domain-metrics.txt", &[("expiry", expiry.to_string())]);
    data::wait_for_log(&gateway.process, "domains", &[]);
    data::wait_for_log(&sidecars[0].process, "sidecar", &[]);

    // Only a pair that is new is handed over.
    for pair in ["certificates/dev/new"].into_iter().chain(PAIRS) {
        let certificate = read(folder, &format!("{pair}/tls.crt"));
        let is_new =
            fs::read_to_string(released.path(&format!("state/{pair}/tls.crt"))).ok() != Some(certificate);
        wait_for(&format!("the hook for {pair}"), is_new, || {
            let handed_over = fs::read_to_string(folder.path("handed-over")).unwrap_or_default();
            handed_over.lines().any(|line| line.ends_with(&format!("state/{pair}")))
        });
    }
    assert_pairs();
    for file in ["ca/ca.crt", "ca/ca.key", "certificates/dev/own/tls.key", "certificates/dev/own/tls.csr"] {
        assert_eq!(read(folder, file), read(&released, file), "{file}");
    }
    assert_eq!(read(folder, "certificates/dev/new/ca.crt"), read(&released, "ca/ca.crt"));
    for said in [gateway.process.stderr(), gateway.json("/status").to_string()] {
        assert!(!said.to_lowercase().contains("damaged"), "{said}");
    }
}

fn ordering_from(acme: &Acme, folder: Folder) -> Gateway {
    let domains =
        ["ordered", "refused"].map(|name| Domain::new(name, &format!("{name}.test")).at(free_address()));
    folder.write(Folder::MAIN, domains.concat());
    let listen = free_address().to_string();
    Gateway::options().stateful().args(&acme.flags()).args(&["--acme-listen", &listen]).start_in(folder)
}

#[test]
fn an_ordered_certificate_and_a_back_off_are_kept() {
    let acme = Acme::start();
    let gateway = ordering_from(&acme, acme.unpack(2999));
    gateway.wait_for_domain("refused", "Failed", "the ACME order failed");
    let expected = json!({"certIssued": true, "expiresAt": "2076-12-13T08:32:21Z"});
    data::wait_until_holds("ordered", &expected, || gateway.domain("ordered"));
    acme.orders.assert_not_dialled();
    acme.accounts.assert_not_dialled();
}

#[test]
fn the_next_order_uses_the_stored_account_and_counts_on() {
    let acme = Acme::start();
    let gateway = ordering_from(&acme, acme.unpack(2020));
    drop(acme.orders.accept());
    acme.accounts.assert_not_dialled();
    data::wait_until_holds("attempts.json", &json!({"failures": 2}), || {
        serde_json::from_str::<Value>(&read(&gateway.folder, "certificates/dev/refused/attempts.json"))
            .unwrap()
    });
}
