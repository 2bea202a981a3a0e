//! `/status`, `/connections`, `/explain` and `snigate status`.

use serde_json::{Value, json};

use crate::harness::*;

const HOST: &str = "shop.test";

#[test]
fn status_follows_the_configuration_and_the_traffic() {
    let backend = Backend::named("shop");
    let manifests = yaml![
        Manifest::route("shop", [Rule::host(HOST).weighted("shop", 0)]),
        Manifest::deployment("shop", [backend.address])
    ];
    let gateway = Gateway::start(&manifests);
    gateway.who_serves(HOST);
    gateway.who_serves("other.test");
    gateway.reload(manifests + &site("blog", "blog.test", backend.address));
    gateway.reload_refused("kind: TlsRout");

    let status = gateway.json("/status?q=SHOP");
    assert_eq!([&status["config"]["generation"], &status["routeCount"]], [2, 2]);
    assert!(status["config"]["error"].as_str().unwrap().contains("main.yaml:1:7"));
    assert!(status["config"]["warnings"][0].as_str().unwrap().contains("weight of 0"));
    assert_eq!(status["ingresses"][0]["listen"], json!([gateway.address]));
    assert_eq!(
        status["routes"][0]["rules"][0]["destinations"],
        json!([{"deploymentConfig": "shop", "weight": 100, "share": 1.0, "shareNow": 1.0, "connections": 1}])
    );
    assert_eq!([&status["routes"][1], &status["endpoints"][0]["state"]], [&Value::Null, &json!("healthy")]);
    assert_eq!([&status["refused"][0]["sni"], &status["refused"][0]["outcome"]], ["other.test", "no_route"]);

    let admin = gateway.admin.to_string();
    gateway
        .folder
        .snigate(&["status", "--admin", &admin])
        .exits(0)
        .prints("STALE")
        .prints("did you mean")
        .prints("1 no_route");
    assert_eq!(
        gateway.folder.snigate(&["status", "--json", "--admin", &admin]).json()["config"],
        status["config"]
    );
    gateway.folder.snigate(&["status", "--admin", &free_address().to_string()]).exits(1).says("is running");
}

#[test]
fn connections_are_listed_in_pages() {
    let backend = Backend::manual();
    let gateway = Gateway::start(site("shop", HOST, backend.address));
    let links: Vec<_> = (0..7).map(|_| gateway.link(HOST, &backend)).collect();
    let mut clients = Vec::new();
    let mut after = json!(0);
    while !after.is_null() {
        let page = gateway.json(&format!("/connections?limit=3&after={after}"));
        assert_eq!([&page["total"], &page["connections"][0]["sni"]], [&json!(7), &json!(HOST)]);
        clients.extend(
            page["connections"].as_array().unwrap().iter().map(|connection| connection["client"].clone()),
        );
        after = page["next"].clone();
    }
    assert!(
        clients.len() == 7
            && links.iter().all(|(client, _)| clients.contains(&json!(client.stream.local_addr().unwrap())))
    );
    assert_eq!(gateway.status_of("/connections?limit=many"), 400);
}

#[test]
fn explain_answers_from_the_table_being_served() {
    let gateway = Gateway::start(site("shop", HOST, "127.0.0.1:1"));
    assert_eq!(gateway.json("/explain?host=Shop.test&alpn=h2")["route"], "shop");
    assert_eq!(gateway.json("/explain?host=shap.test")["nearest"][0]["route"], "shop");
    assert_eq!(gateway.status_of("/explain?host=a%20b"), 400);
}

#[test]
fn schema_and_completions_are_printed() {
    assert!(run(snigate().arg("schema")).exits(0).json()["definitions"]["tlsRoute"].is_object());
    run(snigate().args(["completions", "bash"])).exits(0).prints("--drain-timeout");
    run(snigate().args(["completions", "dos"])).exits(2);
}
