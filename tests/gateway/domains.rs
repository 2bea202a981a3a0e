//! Domains on the built-in CA: manifests, mapping, what Ready means, and mTLS.

use std::fs;

use serde_json::json;

use crate::harness::*;

const HOST: &str = "api.dev.test";

fn api() -> Domain {
    Domain::new("api", HOST)
}

#[test]
fn both_examples_of_the_schema_load() {
    let examples = "
apiVersion: networks.blanketops.dev/v1alpha1
kind: Domain
metadata:
  name: for-kaniko-app-domain
  namespace: dev
spec:
  contract:
    host: api.dev.example.com
    routeRef:
      name: route-sample
    tlsStrategy: platform
    mtls:
      enforced: false
---
apiVersion: networks.blanketops.dev/v1alpha1
kind: Domain
metadata:
  name: client-a-domain
  namespace: dev
spec:
  contract:
    host: app.client-a.co.za
    routeRef:
      name: route-client-a
    tlsStrategy: custom
    renewBefore: 720h
    mtls:
      enforced: true
";
    Folder::with(examples).check().exits(0).says("dev/client-a-domain is Pending").says("`route-sample`");
}

#[test]
fn a_domain_that_is_wrong_on_its_face_is_refused() {
    let refused =
        |manifest: Manifest, text| _ = Folder::with(manifest.to_string()).check().exits(1).says(text);
    for bad in ["..", "../up", "a/b", "Upper"] {
        refused(api().alone().meta("name", bad), "Kubernetes name");
        refused(api().alone().meta("namespace", bad), "Kubernetes name");
    }
    for bad in ["single", "*.dev.test", "127.0.0.1"] {
        refused(api().with("host", bad).alone(), "fully qualified");
    }
    refused(api().with("tlsStrategy", "custon").alone(), "custom");
    refused(api().with("mtls", json!({"enforce": true})).alone(), "enforced");
}

#[test]
fn a_ready_domain_shows_in_the_status_the_table_and_the_metrics() {
    let endpoint = free_address();
    let workload = plain_workload();
    let gateway = Gateway::options().builtin_ca().start(api().at(endpoint));
    let _sidecar = Sidecar::start_at(endpoint, &gateway.pair_folder("api"), &workload, &[]);

    let status = gateway.wait_for_domain("api", "Ready", "");
    assert_eq!(status["tlsStatus"], "Active");
    assert!(status["certificateRef"].is_object() && status["domainMappingRef"].is_object());
    for (at, kind) in ["DomainClaimReady", "CertificateReady", "Ready"].into_iter().enumerate() {
        assert_eq!([&status["conditions"][at]["type"], &status["conditions"][at]["status"]], [kind, "True"]);
    }
    let client = tls::verifying_client(&gateway.builtin_root(), None);
    assert_eq!(tls::fetch(gateway.address, HOST, client).unwrap(), "hello");

    let expiry = status["expiresAt"].as_str().unwrap();
    let table = gateway.folder.snigate(&["status", "--admin", &gateway.admin.to_string()]);
    table.exits(0).prints("EXPIRES").prints(&format!("{HOST}  Ready  {expiry}"));
    assert_eq!(gateway.metric("snigate_domains", &[("phase", "Ready")]), 1);
    let labels = [("namespace", "dev"), ("domain", "api")];
    let seconds = gateway.metric("snigate_certificate_expiry_timestamp_seconds", &labels);
    assert_eq!(seconds as i64, expiry.parse::<jiff::Timestamp>().unwrap().as_second());

    gateway.reload(site("other", "other.test", endpoint));
    gateway.wait_for_metric("snigate_domains", &[], 0);
    gateway.wait_for_metric("snigate_certificate_expiry_timestamp_seconds", &[], 0);
}

#[test]
fn without_an_issuer_a_domain_is_mapped_and_stays_pending() {
    let backend = Backend::named("api");
    let gateway = Gateway::options().stateful().start(api().at(backend.address));
    gateway.wait_for_domain("api", "Pending", "--builtin-ca");
    assert_eq!(gateway.who_serves(HOST), "api");
    assert!(!gateway.builtin_root().exists());
}

#[test]
fn platform_domains_share_the_wildcard() {
    let endpoint = free_address();
    let workload = plain_workload();
    let platform = |name, host| Domain::new(name, host).with("tlsStrategy", "platform").at(endpoint);
    let manifests =
        yaml![platform("api", HOST), platform("web", "web.dev.test"), platform("deep", "a.b.dev.test")];
    let options = || Gateway::options().args(&["--platform-domain", "*.dev.test"]);
    let gateway = options().builtin_ca().start(&manifests);
    let _sidecar = Sidecar::start_at(endpoint, &gateway.folder.path("state/platform"), &workload, &[]);

    for name in ["api", "web"] {
        assert_eq!(gateway.wait_for_domain(name, "Ready", "")["certificateRef"], json!(null));
        let client = tls::verifying_client(&gateway.builtin_root(), None);
        assert_eq!(tls::fetch(gateway.address, &format!("{name}.dev.test"), client).unwrap(), "hello");
    }
    gateway.wait_for_domain("deep", "Failed", "one label under");

    // Another gateway is given that certificate, and no key.
    let wildcard = gateway.folder.path("state/platform/tls.crt");
    let keyless =
        options().stateful().args(&["--platform-cert", wildcard.to_str().unwrap()]).start(&manifests);
    keyless.wait_for_domain("api", "Ready", "");
}

#[test]
fn a_workload_with_the_wrong_certificate_is_not_ready() {
    let wrong = tls::backend(tls::Authority::generate().server(HOST), "wrong");
    let gateway = Gateway::options().builtin_ca().start(api().at(wrong.address));
    gateway.wait_for_domain("api", "Provisioning", "serves another certificate");

    let sidecar = Sidecar::start(&gateway.pair_folder("api"), &plain_workload(), &[]);
    gateway.reload(api().at(sidecar.address));
    gateway.wait_for_domain("api", "Ready", "");
}

#[test]
fn the_route_decides_whether_there_is_a_mapping() {
    let backend = Backend::named("api");
    let gateway = Gateway::options().builtin_ca().start(api().alone().to_string());
    for (fields, phase, text, tls_status, served_by) in [
        (json!({"host": "other.test"}), "Failed", "another host", "Failed", "nobody"),
        (json!({"path": "/v1"}), "Failed", "has a path", "Failed", "nobody"),
        (json!({"serviceUnitRef": {"name": "absent"}}), "Failed", "absent", "Failed", "nobody"),
        (json!({"tlsEnabled": false}), "Pending", "tlsEnabled", "Disabled", "api"),
        (json!({"enabled": false}), "Pending", "is disabled", "Disabled", "nobody"),
    ] {
        gateway.reload(api().with_route(fields, backend.address));
        assert_eq!(gateway.wait_for_domain("api", phase, text)["tlsStatus"], tls_status);
        assert_eq!(gateway.who_serves(HOST), served_by);
        assert_eq!(gateway.certificate("api"), "");
    }
}

#[test]
fn a_tls_route_can_own_a_domain_whose_host_it_matches() {
    let endpoint = free_address();
    let workload = plain_workload();
    let route = Manifest::route("api", [Rule::host("*.dev.test").to("api")]).meta("namespace", "dev");
    let stray = Domain::new("stray", "stray.test").with("routeRef", json!({"name": "api"}));
    let manifests = yaml![route, Manifest::deployment("api", [endpoint]), api().alone(), stray.alone()];
    let gateway = Gateway::options().builtin_ca().start(manifests);
    let _sidecar = Sidecar::start_at(endpoint, &gateway.pair_folder("api"), &workload, &[]);

    gateway.wait_for_domain("api", "Ready", "");
    gateway.wait_for_domain("stray", "Failed", "no rule of its TlsRoute");
}

#[test]
fn a_host_stays_with_the_domain_on_record_across_a_restart() {
    let [old, new] = ["old", "new"].map(Backend::named);
    let holder = Domain::new("old", HOST).at(old.address);
    let gateway = Gateway::options().builtin_ca().start(&holder);
    wait_until("the record", || gateway.folder.path("state/claims.json").exists());

    // By name alone, the newcomer would win.
    let folder = gateway.kill();
    let newcomer = Domain::new("new", HOST).at(new.address);
    folder.write(Folder::MAIN, yaml![newcomer, holder]);
    let gateway = Gateway::options().builtin_ca().start_in(folder);
    gateway.wait_for_domain("new", "Failed", "taken by the older Domain dev/old");
    assert_eq!((gateway.who_serves(HOST).as_str(), gateway.certificate("new").as_str()), ("old", ""));

    gateway.reload(&newcomer);
    assert_eq!(gateway.who_serves(HOST), "new");
}

#[test]
fn a_domain_cannot_take_another_routes_host() {
    let [theirs, ours] = ["theirs", "ours"].map(Backend::named);
    let gateway = Gateway::options().builtin_ca().start(api().alone().to_string());
    for (pattern, phase, winner) in
        [(HOST, "Failed", "theirs"), ("*", "Provisioning", "ours"), ("*.dev.test", "Failed", "theirs")]
    {
        gateway.reload(yaml![site("theirs", pattern, theirs.address), api().at(ours.address)]);
        gateway.wait_for_domain("api", phase, "");
        assert_eq!(gateway.who_serves(HOST), winner);
    }
}

#[test]
fn an_enforced_host_admits_only_allowed_identities() {
    let endpoint = free_address();
    let workload = plain_workload();
    let gateway = Gateway::options().builtin_ca().start(api().enforced().at(endpoint));
    let root = gateway.builtin_root();
    let flags = ["--client-ca", root.to_str().unwrap(), "--allow", "spiffe://cluster.local/ns/dev/*"];
    let _sidecar = Sidecar::start_at(endpoint, &gateway.pair_folder("api"), &workload, &flags);
    gateway.wait_for_domain("api", "Ready", "");

    let identity = |name: &str, state, out| {
        let output = gateway.folder.snigate(&["identity", name, "--state-dir", state, "--out", out]);
        output.exits(0).prints(&format!("spiffe://cluster.local/ns/{}", name.replace('/', "/sa/")));
        gateway.folder.path(out)
    };
    let fetch = |identity| tls::fetch(gateway.address, HOST, tls::verifying_client(&root, identity));
    let good = identity("dev/billing", "state", "good");
    let own = gateway.folder.path("state/identities/dev/api");
    let unlisted = identity("prod/billing", "state", "unlisted");
    let foreign = identity("dev/billing", "other-state", "foreign");

    assert_eq!([fetch(Some(&good)).unwrap(), fetch(Some(&own)).unwrap()], ["hello"; 2]);
    for refused in [None, Some(&*unlisted), Some(&*foreign)] {
        let error = fetch(refused).unwrap_err();
        assert!(error.contains("alert"), "{refused:?}: {error}");
    }
}

#[test]
fn an_enforced_host_is_denied_while_its_workload_would_serve_anyone() {
    let endpoint = free_address();
    let workload = plain_workload();
    let fallback = Backend::named("fallback");
    let manifests = yaml![api().enforced().at(endpoint), site("fallback", "*", fallback.address)];
    let gateway = Gateway::options().builtin_ca().start(manifests);
    let open = Sidecar::start_at(endpoint, &gateway.pair_folder("api"), &workload, &[]);
    gateway.wait_for_domain("api", "Provisioning", "doesn't refuse clients without a certificate");
    assert!(tls::fetch(gateway.address, HOST, tls::trusting_client()).is_err());
    gateway.wait_for_outcome("denied", 1);

    // A server that asks for a certificate, and goes on without one, is no better.
    drop(open);
    let optional = rustls::server::WebPkiClientVerifier::builder_with_provider(
        tls::Authority::generate().roots(),
        tls::provider().into(),
    );
    let (chain, key) = tls::pair_in(&gateway.pair_folder("api"));
    let config = tls::server_builder(tls::provider())
        .with_client_cert_verifier(optional.allow_unauthenticated().build().unwrap());
    let lax = tls::backend(config.with_single_cert(chain, key).unwrap(), "lax");
    let manifests = fs::read_to_string(gateway.folder.path(Folder::MAIN)).unwrap();
    gateway.reload(manifests.replace(&endpoint.to_string(), &lax.address.to_string()));
    gateway.wait_for_domain("api", "Provisioning", &format!("{} doesn't refuse", lax.address));
    assert!(tls::fetch(gateway.address, HOST, tls::trusting_client()).is_err());
    gateway.wait_for_outcome("denied", 2);
}

#[test]
fn a_refusal_under_tls_1_2_counts_too() {
    let gateway = Gateway::options().builtin_ca().start(api().enforced().at(free_address()));
    gateway.wait_for_domain("api", "Provisioning", "have the workload serve");
    let roots = tls::Authority::generate().roots();
    let verifier = rustls::server::WebPkiClientVerifier::builder_with_provider(roots, tls::provider().into());
    let builder = rustls::ServerConfig::builder_with_provider(tls::provider().into())
        .with_protocol_versions(&[&rustls::version::TLS12])
        .unwrap()
        .with_client_cert_verifier(verifier.build().unwrap());
    let (chain, key) = tls::pair_in(&gateway.pair_folder("api"));
    let strict = tls::backend(builder.with_single_cert(chain, key).unwrap(), "strict");

    gateway.reload(api().enforced().at(strict.address));
    gateway.wait_for_domain("api", "Ready", "");
}

#[test]
fn probes_send_the_backends_proxy_header() {
    let backend = Backend::manual();
    let route = Manifest::route("api", [Rule::host(HOST).to("api")]).meta("namespace", "dev");
    let deployment = Manifest::deployment("api", [backend.address]).spec("proxyProtocol", "v1");
    let _gateway = Gateway::options().builtin_ca().start(yaml![route, deployment, api().alone()]);
    backend.accept().expect("PROXY ");
}
