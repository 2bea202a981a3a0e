//! Every kind of way in shows in `explain`, in `/status` and on the page.

use serde_json::json;

use crate::harness::*;

const MANIFESTS: &str = r#"
apiVersion: lowops.manifests.v1
kind: PublicIngress
metadata: {name: edge}
spec:
  listen: ["TLS"]
  httpListen: ["PLAIN"]
  nonTls:
    - {protocol: ssh, afterSilence: 2s, deploymentConfig: ssh, allow: 192.0.2.0/24}
    - {startsWith: "<b>", refuse: true}
    - {deploymentConfig: db}
---
apiVersion: lowops.manifests.v1
kind: PublicIngress
metadata: {name: mysql}
spec: {listen: ["FORWARD"], forward: {deploymentConfig: db, port: 3306}}
---
apiVersion: lowops.manifests.v1
kind: TlsRoute
metadata: {name: sites}
spec:
  rules:
    - matches: [{sniHost: shop.test, client: 192.0.2.0/24}]
      action: {destinations: [{deploymentConfig: staging}]}
    - matches: [{sniHost: shop.test}]
      action:
        destinations: [{deploymentConfig: shop}]
        http: {destinations: [{deploymentConfig: acme}], paths: [/.well-known/], proxyProtocol: v1}
    - matches: [{sniHost: old.test}]
      action: {refuse: true}
    - matches: [{sniRegex: 'b(\d+)\.kafka\.test'}]
      action: {allow: 127.0.0.0/8, destinations: [{deploymentConfig: brokers}]}
---
apiVersion: lowops.manifests.v1
kind: DeploymentConfig
metadata: {name: brokers}
spec: {endpoints: ["kafka-$1.test:9093"], reach: [127.0.0.2], family: ipv4, nameservers: ["NAMESERVER"]}
---
"#;

fn start(nameserver: &Nameserver) -> Gateway {
    nameserver.answer("kafka-7.test", &[[127, 0, 0, 2], [127, 0, 0, 3]]);
    let mut manifests = MANIFESTS.replace("NAMESERVER", &nameserver.address.to_string());
    for listener in ["TLS", "PLAIN", "FORWARD"] {
        manifests = manifests.replace(&format!("\"{listener}\""), &format!("\"{}\"", free_address()));
    }
    let backend =
        |(name, host): (&str, u8)| Manifest::deployment(name, [format!("127.0.0.{host}")]).to_string();
    let backends = [("ssh", 11), ("db", 12), ("staging", 13), ("shop", 14), ("acme", 15)].map(backend);
    Gateway::start(manifests + &backends.concat())
}

#[test]
fn explain_tells_of_each_way() {
    let nameserver = Nameserver::start();
    let gateway = start(&nameserver);
    let explain = |args: &[&str]| gateway.ask(&[&["explain", "--live"], args].concat());

    let shop = explain(&["shop.test"]);
    shop.exits(0).prints("rule          1 (shop.test)");
    shop.prints("other clients those such as 192.0.2.0 get rule 0 of sites");
    shop.prints("plain HTTP    is passed to acme:80, by rule 1 of sites")
        .prints("paths       /.well-known/;");
    shop.prints("not TLS       ssh, or 2s of silence goes to ssh\n  guards      allow 192.0.2.0/24");
    shop.prints("not TLS       what starts with \"<b>\" is refused").prints("what is not TLS goes to db");
    let from_office = explain(&["shop.test", "--client", "192.0.2.7"]);
    from_office.exits(0).prints("0 (shop.test from 192.0.2.0/24)").prints("plain HTTP    is redirected");

    explain(&["old.test"])
        .exits(1)
        .prints("denied        the rule refuses every client")
        .prints("gets a 403");
    explain(&["b7.kafka.test"])
        .exits(0)
        .prints(r"3 (~b(\d+)\.kafka\.test)")
        .prints("dials       kafka-7.test:9093");
    explain(&["b7.kafka.test.org"]).exits(1).prints("has to match the whole name");
    let forwarded = explain(&["--ingress", "mysql"]);
    forwarded.exits(0).prints("mysql:forward").prints("(every connection)").prints("127.0.0.12:3306");
}

#[test]
fn status_has_each_way() {
    let nameserver = Nameserver::start();
    let gateway = start(&nameserver);
    let rules = |route: &str| gateway.json(&format!("/status?q={route}"))["routes"][0]["rules"].clone();

    let sites = rules("sites");
    assert_eq!(sites[0]["matches"], json!(["shop.test from 192.0.2.0/24"]));
    assert_eq!(sites[1]["http"]["paths"], json!(["/.well-known/"]));
    assert_eq!(sites[2]["refuse"], true);
    assert_eq!(sites[3]["destinations"][0]["reach"], json!(["127.0.0.2/32"]));
    assert_eq!(sites[3]["destinations"][0]["shareNow"], 1.0);
    assert_eq!(rules("edge:nonTls")[0]["matches"], json!(["ssh, or 2s of silence"]));
    assert_eq!(rules("mysql:forward")[0]["matches"], json!(["every connection"]));
    for found_by in ["b7.kafka.test", "acme"] {
        assert_eq!(
            gateway.json(&format!("/status?q={found_by}"))["routes"][0]["name"],
            "sites",
            "{found_by}"
        );
    }
    gateway.ask(&["status", "shop.test"]).exits(0).prints("staging").prints("100% shop");
}

#[test]
#[ignore = "needs chromium"]
fn the_page_shows_each_way() {
    let nameserver = Nameserver::start();
    let gateway = start(&nameserver);
    let mut page = Browser::open(&gateway, "", 1280);
    for text in [
        "shop.test from 192.0.2.0/24",
        "plain HTTP for /.well-known/ to acme:80",
        "refuses every client",
        r"~b(\d+)\.kafka\.test",
        "→ brokers (reach 127.0.0.2/32, family ipv4",
        "what starts with \"<b>\"",
        "every connection",
    ] {
        page.wait_for("#routes", text);
    }
    page.wait_for("#ingresses", "(plain TCP)");
    page.wait_for("#endpoints", "kafka-$1.test:9093");

    page.type_in("[name=host]", "b7.kafka.test");
    page.press("Enter");
    for text in [
        "dials kafka-7.test:9093",
        "127.0.0.2:9093: permitted",
        "127.0.0.3:9093: the name leads to a loopback",
    ] {
        page.wait_for("#explanation", text);
    }
    page.assert_no_fault();
}
