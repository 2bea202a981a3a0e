//! An IPv4 client behind NAT64 is itself.

use serde_json::json;

use crate::harness::*;

const HOST: &str = "shop.test";
const FIRST: &str = "64:ff9b::c633:6407";
const SECOND: &str = "64:ff9b::cb00:7108";

fn guarded(field: &str, value: serde_json::Value, is_on_rule: bool, backend: &Backend) -> Gateway {
    let ingress = Manifest::ingress("edge").spec("acceptProxyProtocol", "127.0.0.1");
    let rule = Rule::host(HOST).to("shop");
    let (ingress, rule) =
        if is_on_rule { (ingress, rule.action(field, value)) } else { (ingress.spec(field, value), rule) };
    Gateway::start(yaml![
        ingress,
        Manifest::route("shop", [rule]),
        Manifest::deployment("shop", [backend.address])
    ])
}

/// The connection, if the client is served.
fn visit(gateway: &Gateway, client: &str) -> Option<Peer> {
    let addresses =
        if client.contains(':') { format!("TCP6 {client} ::1") } else { format!("TCP4 {client} 127.0.0.1") };
    let peer = gateway
        .open([format!("PROXY {addresses} 4000 443\r\n").into_bytes(), Hello::to(HOST).bytes()].concat());
    peer.greeting().map(|_| peer)
}

#[test]
fn it_has_limits_of_its_own_and_is_listed_by_its_ipv4_address() {
    let backend = Backend::named("shop");
    for is_on_rule in [false, true] {
        let gateway = guarded("maxConnectionsPerClient", json!(1), is_on_rule, &backend);
        let visits = [FIRST, SECOND, FIRST, "198.51.100.7"].map(|client| visit(&gateway, client));
        assert_eq!(visits.each_ref().map(Option::is_some), [true, true, false, false]);
        gateway.wait_for_outcome("over_limit", 2);
        for (filter, total) in [("198.51.100.0/24", 1), (FIRST, 1), ("64:ff9b::/96", 2), ("192.0.2.0/24", 0)]
        {
            assert_eq!(gateway.json(&format!("/connections?client={filter}"))["total"], total, "{filter}");
        }
        assert_eq!(gateway.json("/connections?top")["clients"][0]["client"], "198.51.100.7");

        let gateway = guarded("maxRatePerClient", json!(1), is_on_rule, &backend);
        assert!(visit(&gateway, FIRST).is_some() && visit(&gateway, SECOND).is_some());
    }
}

#[test]
fn allow_deny_and_explain_match_it_and_no_private_address_is_believed() {
    let backend = Backend::named("shop");
    let clients = [FIRST, SECOND, "64:ff9b::a00:1"];
    for (field, expected) in [("allow", [true, false, false]), ("deny", [false, true, false])] {
        for is_on_rule in [false, true] {
            let gateway = guarded(field, json!(["198.51.100.0/24", "10.0.0.0/8"]), is_on_rule, &backend);
            assert_eq!(clients.map(|client| visit(&gateway, client).is_some()), expected, "{field}");
            for (client, is_served) in clients.into_iter().zip(expected) {
                gateway.folder.snigate(&["explain", HOST, "--client", client]).exits((!is_served).into());
            }
        }
    }
}

#[test]
fn it_can_be_the_one_who_gets_in_by_a_side_door() {
    let route = |name: &str, field, network: &str| {
        Manifest::route(name, [Rule::host(&format!("{name}.test")).to("shop").action(field, [network])])
    };
    let folder = Folder::with(yaml![
        route("admin", "deny", "198.51.100.0/24"),
        route("open", "allow", "64:ff9b::198.51.100.0/120"),
        Manifest::deployment("shop", ["192.0.2.1:443"]),
    ]);
    folder.check().exits(1).says("an IPv6 client who is kept from `admin.test`");
}

#[test]
fn diff_knows_that_an_ipv4_network_admits_it_as_a_client_but_not_as_a_proxy() {
    let widening = |field, before: &[&str], after: &[&str]| {
        let manifests = |list: &[&str]| {
            yaml![Manifest::ingress("edge").spec(field, list), site("shop", HOST, "192.0.2.1:443")]
        };
        let folder = Folder::with(manifests(after));
        folder.write("old/main.yaml", manifests(before));
        folder.snigate(&["diff", "--against", "old", "--json"]).exits(0).json().to_string()
    };
    let both = ["198.51.100.7", FIRST];
    assert!(!widening("allow", &both[..1], &both).contains("gets in"));
    assert!(!widening("deny", &both, &both[..1]).contains("gets in"));
    assert!(widening("allow", &both[1..], &both).contains("a client such as 198.51.100.7 gets in"));
    assert!(widening("acceptProxyProtocol", &both[..1], &both).contains(&format!("{FIRST} may claim")));
}
