//! `explain --live` and `status HOST`: what a running gateway says of one name.

use serde_json::{Value, json};

use crate::harness::*;

const HOST: &str = "shop.test";

fn ask(gateway: &Gateway, args: &[&str]) -> Output {
    Folder::empty().snigate(&[args, &["--admin", &gateway.admin.to_string()]].concat())
}

#[test]
fn an_answer_says_whether_it_is_from_files_or_from_the_gateway() {
    let gateway = Gateway::start(site("shop", HOST, free_address()));
    gateway.reload_refused("broken: [");
    gateway.folder.write("next/new.yaml", site("next", HOST, free_address()));

    ask(&gateway, &["explain", HOST, "--live"])
        .exits(0)
        .prints("shop")
        .prints("generation 1")
        .prints("refused");
    ask(&gateway, &["explain", "other.test", "--live"]).exits(1).prints("nearest");
    ask(&gateway, &["explain", HOST, "--live", "--ingress", "nowhere"]).exits(1).says("nowhere");
    let offline = ["explain", HOST, "--config", "next"];
    gateway.folder.snigate(&offline).exits(0).prints("next/new.yaml").prints("--live");
    assert_eq!(
        gateway.folder.snigate(&[&offline[..], &["--json"]].concat()).json()["files"],
        json!(["next/new.yaml"])
    );
}

#[test]
fn a_live_answer_has_each_endpoints_state_and_the_shares_that_follow() {
    let dead = free_address();
    let spare = Backend::manual();
    let gateway = Gateway::start(yaml![
        Manifest::route("shop", [Rule::host(HOST).to("main").to("spare").marked("standby")]),
        Manifest::deployment("main", [dead]),
        Manifest::deployment("spare", [spare.address]),
    ]);
    let _link = gateway.link(HOST, &spare);

    let answer = ask(&gateway, &["explain", HOST, "--live", "--json"]).exits(0).json();
    let [main, standby] = [0, 1].map(|at| &answer["destinations"][at]);
    assert_eq!([&main["share"], &main["shareNow"], &standby["shareNow"]], [1.0, 0.0, 1.0]);
    assert_eq!([&main["states"][0]["state"], &standby["states"][0]["state"]], ["resting", "healthy"]);
    ask(&gateway, &["explain", HOST, "--live"])
        .prints(&format!("{dead} resting, 0 open; last error at"))
        .prints(&format!("{} healthy, 1 open", spare.address))
        .prints("standby; gets 100% now");
}

#[test]
fn spaces_separate_alpn_ids_too() {
    let route = Manifest::route("shop", [Rule::host(HOST).alpn(&["http/1.1"]).to("shop")]);
    let gateway = Gateway::start(yaml![route, Manifest::deployment("shop", [free_address()])]);

    for answer in [
        gateway.json("/explain?host=shop.test&alpn=h2+http/1.1"),
        gateway.folder.snigate(&["explain", HOST, "--alpn", "h2 http/1.1", "--json"]).json(),
    ] {
        assert_eq!([&answer["alpn"], &answer["route"]], [&json!(["h2", "http/1.1"]), &json!("shop")]);
    }
    ask(&gateway, &["status", HOST])
        .exits(0)
        .prints("not for every hello")
        .prints("must offer ALPN http/1.1");
}

#[test]
fn an_enforced_host_that_is_denied_has_no_share() {
    let lax = Backend::named("lax");
    let domain = Domain::new("shop", HOST).enforced();
    let gateway = Gateway::options().builtin_ca().start(domain.at(lax.address));
    assert_eq!(gateway.who_serves(HOST), "nobody");
    gateway.wait_for_outcome("denied", 1);

    let answer = gateway.json("/explain?host=shop.test");
    assert_eq!(answer["mtls"], json!({"domain": "dev/shop", "denied": true}));
    let destination = &answer["destinations"][0];
    assert_eq!([&destination["share"], &destination["states"][0]["admitted"]], [&json!(0.0), &json!(false)]);
    let status = ask(&gateway, &["status", HOST]);
    status.exits(1).prints("not served: mTLS is enforced").prints("PHASE").prints("denied");
    assert!(!status.stdout.contains("100%"), "{status}");
    let offline = || gateway.folder.snigate(&["explain", HOST, "--state-dir", "state"]);
    offline().exits(0).prints("only endpoints seen to demand a certificate");

    gateway.reload(yaml![domain.alone(), site("rest", "*", lax.address)]);
    for output in [offline(), ask(&gateway, &["explain", HOST, "--live"])] {
        output.exits(1).prints("destination   0% rest").prints("denied        mTLS is enforced");
    }
}

#[test]
fn the_status_of_a_host_says_why_its_clients_fail() {
    let dead = free_address();
    let blog = Backend::named("blog");
    let gateway = Gateway::start(site("shop", HOST, dead) + &site("blog", "blog.test", blog.address));
    for host in [HOST, "shap.test"] {
        assert_eq!(gateway.who_serves(host), "nobody");
    }
    gateway.wait_for_outcome("connect_failed", 1);
    gateway.wait_for_outcome("no_route", 1);

    let output = ask(&gateway, &["status", "Shop.test"]);
    output
        .exits(1)
        .prints("shop.test is not served: no endpoint is healthy")
        .prints(&format!("{dead} resting"));
    let is_the_failure = |line: &str| line.contains("connect_failed") && line.contains("refused");
    assert!(output.stdout.lines().any(is_the_failure) && !output.stdout.contains("shap"), "{output}");
    let report = ask(&gateway, &["status", HOST, "--json"]).exits(1).json();
    assert_eq!([&report["routes"][0]["route"], &report["failures"][0]["sni"]], ["shop", HOST]);

    ask(&gateway, &["status", "shap.test"])
        .exits(1)
        .prints("no rule matches")
        .prints("nearest")
        .prints("no_route");
    ask(&gateway, &["status", "blog.test"]).exits(0).prints("blog.test is served\n").prints("none of");
    ask(&gateway, &["status", "https://blog.test"]).exits(2);
    assert_eq!(gateway.status_of("/host"), 400);
}

#[test]
fn the_status_of_a_host_finds_its_ingress_and_whom_that_refused() {
    let office = free_address();
    let backend = Backend::named("shop");
    let gateway = Gateway::start(yaml![
        Manifest::ingress("default"),
        Manifest::ingress("office").listen([office]).spec("allow", ["10.0.0.0/8"]),
        Manifest::route("shop", [Rule::host(HOST).to("shop")]).meta("public-ingress", "office"),
        Manifest::deployment("shop", [backend.address]).spec("drain", [backend.address.to_string()]),
    ]);
    assert_eq!(Gateway::who_answers(office, &Hello::to(HOST)), "nobody");
    gateway.wait_for_outcome("denied", 1);

    let report = ask(&gateway, &["status", HOST, "--json"]).exits(1).json();
    assert_eq!([&report["routes"][0]["ingress"], &report["routes"][1]], [&json!("office"), &Value::Null]);
    assert!(report["routes"][0]["obstacle"].as_str().unwrap().contains("drained"), "{report}");
    assert_eq!(
        [&report["failures"][0]["outcome"], &report["failures"][0]["sni"]],
        [&json!("denied"), &Value::Null]
    );
}

#[test]
fn the_names_of_a_skipped_file_are_said_to_be_closed() {
    let gateway =
        Gateway::options().args(&["--on-error", "skip"]).start(site("rest", "*.test", free_address()));
    let skip =
        |content: String| gateway.expect_reload("ok", |folder| folder.replace("config/bad.yaml", &content));
    let ingress = || gateway.json("/status")["ingresses"][0].take();

    skip(Manifest::route("shop", [Rule::host(HOST).to("rest").action("alow", ["10.0.0.0/8"])]).to_string());
    ask(&gateway, &["explain", HOST, "--live"])
        .exits(1)
        .prints("denied        the name is closed: a file that has shop.test is skipped");
    ask(&gateway, &["status", HOST]).exits(1).prints("is not served: the name is closed");
    assert!(gateway.json("/explain?host=shop.other")["refusal"].is_null());
    assert_eq!(ingress()["fences"], json!([HOST]));

    skip("kind: TlsRoute\nspec: [".to_owned());
    ask(&gateway, &["explain", "blog.test", "--live"]).exits(1).prints("only exact names are served");
    assert_eq!(ingress()["exactNamesOnly"], true);
}

#[test]
fn a_way_that_is_closed_is_shown_with_its_reason() {
    let endpoint = free_address();
    let gateway = Gateway::options().builtin_ca().start(yaml![
        Domain::new("shop", HOST).enforced().at(endpoint),
        Manifest::ingress("default").spec("nonTls", json!({"deploymentConfig": "ssh"})),
        Manifest::deployment("ssh", [endpoint]),
    ]);

    ask(&gateway, &["explain", HOST, "--live"])
        .prints("closed        tcp by rule 0 of default:nonTls: `nonTls`");
    let answer = gateway.json("/explain?host=shop.test");
    assert!(
        answer["nonTls"].is_null() && answer["closed"][0]["why"].as_str().unwrap().contains("enforces mTLS")
    );
    assert_eq!(gateway.json("/status")["ingresses"][0]["closed"], answer["closed"]);
}
