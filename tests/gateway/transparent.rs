//! Dialling from the client's address. A client, the gateway and a backend each have a network namespace.

use std::fs;

use serde_json::json;

use crate::draining::{HOST, endpoint, shop};
use crate::harness::namespace::{confined, on};
use crate::harness::*;
use crate::http_checks::{check, nginx};
use crate::manual::read;

/// The test's own namespace is the gateway's.
const WIRING: &str = "
    mount -t tmpfs tmpfs /run
    wire() {
        ip netns add $1
        ip link add name $1 type veth peer name eth0 netns $1
        ip address add $2 dev $1
        ip address add $3 dev $1 nodad
        ip link set $1 up
        nsenter --net=/run/netns/$1 sh -ec \"
            ip address add $4 dev eth0; ip address add $5 dev eth0 nodad; ip link set eth0 up\"
    }
    echo 0 > /proc/sys/net/ipv6/conf/default/accept_dad
    wire client 192.0.2.1/24 2001:db8::1/64 192.0.2.2/24 2001:db8::2/64
    wire backend 10.0.0.1/24 fd00::1/64 10.0.0.5/24 fd00::5/64";
const ENDPOINTS: [&str; 2] = ["10.0.0.5:8443", "[fd00::5]:8443"];
/// The gateway's address, and the client's own.
const FAMILIES: [(&str, &str); 2] = [("192.0.2.1", "192.0.2.2"), ("[2001:db8::1]", "2001:db8::2")];

/// The backend is nginx, which answers with the address that it sees.
struct Network {
    _nginx: Process,
    folder: Folder,
}

impl Network {
    fn new() -> Self {
        run(on(None, "sh").args(["-ec", WIRING])).exits(0);
        let folder = Folder::empty();
        let directives = "listen 8443 ssl; listen [::]:8443 ssl; return 200 $remote_addr;";
        Self { _nginx: nginx(on(Some("backend"), "nginx"), &folder, directives), folder }
    }

    fn follow_the_manual(&self) {
        let [for_backend, for_gateway, _] = commands_of_the_manual();
        run(on(Some("backend"), "sh").args(["-ec", &for_backend])).exits(0);
        run(on(None, "sh").args(["-ec", &for_gateway])).exits(0);
    }

    fn access_log(&self) -> String {
        fs::read_to_string(self.folder.path("access.log")).unwrap()
    }
}

/// Those for the backend, for the gateway, and for a backend at one of the gateway's own addresses.
fn commands_of_the_manual() -> [String; 3] {
    let page = read("docs/backends.md");
    let (_, section) = page.split_once("## Transparent dialling").unwrap();
    let blocks = section.split("```").filter_map(|block| block.strip_prefix("sh\n"));
    Vec::from_iter(blocks.map(str::to_owned)).try_into().unwrap()
}

fn transparent(endpoints: &[&str]) -> Manifest {
    Manifest::deployment("shop", endpoints).spec("transparent", true)
}

fn start(deployment: Manifest) -> Gateway {
    let ingress = Manifest::ingress("edge").listen([":4443"]).spec("acceptProxyProtocol", "127.0.0.1");
    Gateway::options().command(confined(",+net_admin")).start(yaml![ingress, shop(deployment)])
}

/// The address that the backend sees when the client connects to `gateway`, or nothing if it can't.
fn seen_through(gateway: &str) -> String {
    let mut curl = on(Some("client"), "curl");
    curl.args(["--silent", "--insecure", "--noproxy", "*", "--connect-to", &format!("::{gateway}:4443")]);
    run(curl.arg(format!("https://{HOST}/"))).stdout
}

#[test]
#[ignore = "needs network namespaces, nft, nginx and curl"]
fn the_backend_sees_the_client_in_both_families() {
    if !is_isolated() {
        return;
    }
    let network = Network::new();
    network.follow_the_manual();
    let gateway = start(transparent(&ENDPOINTS));

    // Taking turns would lead each family to the other's endpoint.
    for (address, client) in FAMILIES {
        for _ in 0..3 {
            assert_eq!(seen_through(address), client);
        }
    }
    for (family, client, server) in
        [("TCP4", "198.51.100.7", "192.0.2.1"), ("TCP6", "2001:db8:7::7", "2001:db8::1")]
    {
        let balancer = Peer::connect(([127, 0, 0, 1], 4443).into());
        balancer.send(format!("PROXY {family} {client} {server} 50000 443\r\n"));
        let mut stream = tls::handshake(balancer, HOST, &[], tls::trusting_client()).unwrap();
        assert_eq!(tls::get(&mut stream).unwrap(), client.as_bytes());
    }
    assert_eq!(gateway.metric("snigate_endpoints", &[("state", "healthy")]), 2);
}

#[test]
#[ignore = "needs network namespaces, nft, nginx and curl"]
fn a_backend_on_the_gateways_machine_sees_a_remote_client() {
    if !is_isolated() {
        return;
    }
    let network = Network::new();
    let folder = Folder::empty();
    let _local =
        nginx(on(None, "nginx"), &folder, "listen 8443 ssl; listen [::]:8443 ssl; return 200 $remote_addr;");
    let assert_seen = |endpoints: [&str; 2]| {
        let _gateway = start(transparent(&endpoints));
        for (address, client) in FAMILIES {
            assert_eq!(seen_through(address), client, "{endpoints:?}");
        }
    };

    network.follow_the_manual();
    assert_seen(["127.0.0.1:8443", "[::1]:8443"]);

    run(on(None, "sh").args(["-ec", &commands_of_the_manual()[2]])).exits(0);
    assert_seen(["192.0.2.1:8443", "[2001:db8::1]:8443"]);
    assert_seen(["10.0.0.1:8443", "[fd00::1]:8443"]);
    assert_seen(["127.0.0.1:8443", "[::1]:8443"]);
    assert_seen(ENDPOINTS);
}

#[test]
#[ignore = "needs network namespaces, nft, nginx and curl"]
fn a_client_without_an_endpoint_of_its_family_is_turned_away() {
    if !is_isolated() {
        return;
    }
    let network = Network::new();
    network.follow_the_manual();

    for (served, other) in [(0, 1), (1, 0)] {
        let gateway = start(transparent(&[ENDPOINTS[served]]));
        assert_eq!(seen_through(FAMILIES[other].0), "");
        gateway.wait_for_outcome("connect_failed", 1);
        assert_eq!(endpoint(&gateway, ENDPOINTS[served].parse().unwrap())["state"], "healthy");
        assert_eq!(seen_through(FAMILIES[served].0), FAMILIES[served].1);
    }
}

#[test]
#[ignore = "needs network namespaces, nft, nginx and curl"]
fn without_a_route_back_clients_fail_and_no_endpoint_rests() {
    if !is_isolated() {
        return;
    }
    let network = Network::new();
    let gateway = start(transparent(&ENDPOINTS).spec("connectTimeout", "1500ms"));

    for (address, _) in FAMILIES {
        assert_eq!(seen_through(address), "");
        assert_eq!(gateway.metric("snigate_endpoints", &[("state", "healthy")]), 2);
    }
    gateway.wait_for_outcome("connect_failed", 2);
    assert_eq!(network.access_log(), "");
    gateway.ask(&["status", HOST]).prints("with `transparent`, the endpoint answers to the client's address");

    network.follow_the_manual();
    for (address, client) in FAMILIES {
        assert_eq!(seen_through(address), client);
    }
}

#[test]
#[ignore = "needs network namespaces, nft, nginx and curl"]
fn checks_come_from_the_gateway_and_a_dead_endpoint_still_rests() {
    if !is_isolated() {
        return;
    }
    let network = Network::new();
    network.follow_the_manual();
    let checked = start(transparent(&ENDPOINTS).spec("healthCheck", check(json!({"protocol": "https"}))));
    wait_until("a check in each family", || {
        let log = network.access_log();
        ["10.0.0.1 ", "fd00::1 "].iter().all(|own| log.lines().any(|line| line.starts_with(own)))
    });
    drop(checked);

    let gateway = start(transparent(&["10.0.0.5:8444", ENDPOINTS[0]]));
    wait_until("the dead endpoint to rest", || {
        assert_eq!(seen_through(FAMILIES[0].0), FAMILIES[0].1);
        gateway.metric("snigate_endpoints", &[("state", "resting")]) == 1
    });
}

#[test]
#[ignore = "needs a user namespace and setpriv"]
fn without_the_capability_a_start_and_a_reload_are_refused() {
    if !is_isolated() {
        return;
    }
    let backend = Backend::named("plain");
    let manifests = shop(transparent(&[&backend.address.to_string()]));
    let folder = Folder::with(&manifests);
    let [listen, admin] = [free_address(), free_address()].map(|address| address.to_string());

    run(confined("").arg("check").current_dir(folder.path(""))).exits(0);
    run(confined("").args(["run", "--listen", &listen, "--admin", &admin]).current_dir(folder.path("")))
        .exits(1)
        .reports("CAP_NET_ADMIN");

    let gateway = Gateway::options().command(confined("")).start(site("shop", HOST, backend.address));
    gateway.reload_refused(manifests);
    gateway.wait_for_log("CAP_NET_ADMIN");
    assert_eq!(gateway.who_serves(HOST), "plain");
}
