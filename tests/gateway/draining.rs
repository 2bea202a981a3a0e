//! Destinations and endpoints that get no new connection.

use std::net::SocketAddr;

use serde_json::{Value, json};

use crate::harness::*;

pub const HOST: &str = "shop.test";

pub fn shop(deployment: Manifest) -> String {
    yaml![Manifest::route("shop", [Rule::host(HOST).to("shop")]), deployment]
}

/// What `/status` says of the endpoint at `address`.
pub fn endpoint(gateway: &Gateway, address: SocketAddr) -> Value {
    let status = gateway.json("/status");
    let mut endpoints = status["endpoints"].as_array().unwrap().iter();
    endpoints.find(|endpoint| endpoint["address"] == address.to_string()).cloned().unwrap_or_default()
}

#[track_caller]
pub fn wait_for_state(gateway: &Gateway, address: SocketAddr, state: &str) {
    wait_for(&format!("the state of {address}"), json!(state), || endpoint(gateway, address)["state"].take());
}

/// Enough connections that an even draw between two would show.
#[track_caller]
pub fn assert_only(gateway: &Gateway, name: &str) {
    for _ in 0..20 {
        assert_eq!(gateway.who_serves(HOST), name);
    }
}

#[test]
fn a_drained_destination_keeps_its_connections_and_gets_no_more() {
    let stable = Backend::named("stable");
    let canary = Backend::manual();
    let with = |rule| {
        yaml![
            Manifest::route("shop", [rule]),
            Manifest::deployment("stable", [stable.address]),
            Manifest::deployment("canary", [canary.address]),
        ]
    };
    let gateway = Gateway::start(with(Rule::host(HOST).to("canary")));
    let (client, server) = gateway.link(HOST, &canary);

    gateway.reload(with(Rule::host(HOST).weighted("stable", 1).to("canary").marked("drain")));

    assert_only(&gateway, "stable");
    canary.assert_not_dialled();
    client.deliver(b"up", &server);
    server.deliver(b"down", &client);
    assert_eq!(endpoint(&gateway, canary.address)["activeConnections"], 1);
    let shown = &gateway.json("/status")["routes"][0]["rules"][0]["destinations"];
    assert_eq!([&shown[0]["drain"], &shown[1]["drain"]].map(|flag| flag == true), [false, true]);
    let explained = &gateway.folder.snigate(&["explain", "--json", HOST]).json()["destinations"];
    assert_eq!([&explained[0]["drain"], &explained[1]["drain"]], [false, true]);
    assert_eq!([&explained[0]["share"], &explained[1]["share"]], [1.0, 0.0]);
}

#[test]
fn nothing_drained_is_a_last_resort() {
    let drained = Backend::manual();
    let rule =
        Rule::host(HOST).to("dead").to("old").marked("drain").to("spare").marked("standby").marked("drain");
    let gateway = Gateway::start(yaml![
        Manifest::route("shop", [rule]),
        Manifest::deployment("dead", [free_address(), drained.address])
            .spec("drain", [drained.address.to_string()]),
        Manifest::deployment("old", [drained.address]),
        Manifest::deployment("spare", [drained.address]),
    ]);

    assert_only(&gateway, "nobody");

    gateway.wait_for_outcome("connect_failed", 20);
    drained.assert_not_dialled();
}

#[test]
fn a_rule_with_every_destination_drained_gets_a_warning_and_serves_nobody() {
    let backend = Backend::manual();
    let gateway = Gateway::start(yaml![
        Manifest::route("shop", [Rule::host(HOST).to("shop").marked("drain")]),
        Manifest::deployment("shop", [backend.address]),
    ]);

    gateway.folder.check().exits(0).says("warning").says("drain");
    let explained = gateway.folder.snigate(&["explain", "--json", HOST]).json();
    assert_eq!(explained["destinations"][0]["share"], 0.0);
    assert_eq!(gateway.who_serves(HOST), "nobody");
    gateway.wait_for_outcome("connect_failed", 1);
    backend.assert_not_dialled();
}

#[test]
fn the_warning_of_weight_zero_points_to_drain() {
    let route = Manifest::route("shop", [Rule::host(HOST).weighted("shop", 0)]);
    let folder = Folder::with(yaml![route, Manifest::deployment("shop", [free_address()])]);

    folder.check().exits(0).says("drain: true");
}

#[test]
fn an_endpoint_drains_and_comes_back_under_every_balance() {
    for balance in ["roundRobin", "leastConnections", "sourceHash"] {
        let old = Backend::manual();
        let new = Backend::named("new");
        let draining = |backend: &Backend| {
            let deployment = Manifest::deployment("shop", [old.address, new.address]);
            shop(deployment.spec("balance", balance).spec("drain", [backend.address.to_string()]))
        };
        let gateway = Gateway::start(draining(&new));
        let (client, server) = gateway.link(HOST, &old);

        gateway.reload(draining(&old));

        assert_only(&gateway, "new");
        old.assert_not_dialled();
        client.deliver(b"up", &server);
        let shown = endpoint(&gateway, old.address);
        assert_eq!((&shown["state"], &shown["activeConnections"]), (&json!("draining"), &json!(1)));
        assert_eq!(gateway.metric("snigate_endpoints", &[("state", "draining")]), 1);
        let explained = gateway.folder.snigate(&["explain", "--json", HOST]).json();
        assert_eq!(explained["destinations"][0]["draining"], json!([old.address.to_string()]));

        drop((client, server));
        wait_for("the last connection", json!(0), || {
            endpoint(&gateway, old.address)["activeConnections"].take()
        });
    }
}

#[test]
fn an_entry_is_a_name_or_an_address_with_or_without_a_port() {
    let old = Backend::manual();
    let new = Backend::named_at(free_address(), "new");
    let name = format!("localhost:{}", old.address.port());
    for entry in [&name, "localhost", "LocalHost", &old.address.to_string(), "127.0.0.1"] {
        let deployment = Manifest::deployment("shop", [name.clone(), new.address.to_string()]);
        let gateway = Gateway::start(shop(deployment.spec("drain", [entry])));

        gateway.folder.snigate(&["check", "--strict"]).exits(0);
        wait_for_state(&gateway, old.address, "draining");
        assert_only(&gateway, "new");
        old.assert_not_dialled();
    }
}

#[test]
fn an_address_that_two_endpoints_share_is_drained_by_either() {
    let old = Backend::manual();
    let new = Backend::named_at(free_address(), "new");
    let name = format!("localhost:{}", old.address.port());
    let endpoints = [old.address.to_string(), name.clone(), new.address.to_string()];
    let gateway = Gateway::start(shop(Manifest::deployment("shop", endpoints).spec("drain", [name])));

    wait_for_state(&gateway, old.address, "draining");
    assert_only(&gateway, "new");
    old.assert_not_dialled();
}

#[test]
fn an_endpoint_as_written_is_drained_at_a_destinations_own_port_too() {
    let old = Backend::manual();
    let written = "127.0.0.1:1";
    let gateway = Gateway::start(yaml![
        Manifest::route("shop", [Rule::host(HOST).at_port("shop", old.address.port())]),
        Manifest::deployment("shop", [written]).spec("drain", [written]),
    ]);

    assert_eq!(endpoint(&gateway, old.address)["state"], "draining");
    assert_eq!(gateway.who_serves(HOST), "nobody");
    old.assert_not_dialled();
}

#[test]
fn neither_a_race_nor_a_retried_hello_reaches_a_draining_endpoint() {
    let drained = Backend::manual();
    let (silent, _filler) = Backend::unresponsive();
    let closing = Backend::scripted(|peer| drop(peer.receive(1)));
    for other in [&silent, &closing] {
        let deployment = Manifest::deployment("shop", [other.address, drained.address]);
        let gateway = Gateway::start(shop(
            deployment.spec("connectTimeout", "600ms").spec("drain", [drained.address.to_string()]),
        ));

        assert_eq!(gateway.who_serves(HOST), "nobody");
        drained.assert_not_dialled();
    }
}

#[test]
fn a_mistake_is_an_error_and_never_lifts_a_drain() {
    let old = Backend::manual();
    let new = Backend::named("new");
    let deployment = Manifest::deployment("shop", [old.address, new.address]);
    let entry = old.address.to_string();
    let gateway = Gateway::start(shop(deployment.clone().spec("drain", [entry.as_str()])));
    let mistakes = [
        ("drain", json!(true)),
        ("drain", json!({"address": entry})),
        ("drain", json!(["not an address"])),
        ("drain", json!(["127.0.0.9"])),
        ("drain", json!(["127.0.0.1:1"])),
        ("drain", json!(["other.test"])),
        ("drian", json!([entry])),
        ("Drain", json!([entry])),
    ];

    for (key, value) in mistakes {
        let manifests = shop(deployment.clone().spec(key, value));
        Folder::with(&manifests).check().exits(1).says("drain");
        gateway.reload_refused(manifests);
        assert_only(&gateway, "new");
    }
    old.assert_not_dialled();

    gateway.reload_refused(shop(deployment.clone().spec("drain", [entry.as_str(), "127.0.0.9"])));
    assert_eq!(endpoint(&gateway, old.address)["state"], "draining");
    gateway.reload(shop(deployment));
    assert_eq!(endpoint(&gateway, old.address)["state"], "healthy");
}

#[test]
fn a_drained_endpoint_is_removed_with_its_entry() {
    let old = free_address();
    let new = Backend::named("new");
    let with = |endpoints: &[SocketAddr]| {
        shop(Manifest::deployment("shop", endpoints).spec("drain", [old.to_string()]))
    };
    let gateway = Gateway::start(with(&[old, new.address]));

    gateway.reload_refused(with(&[new.address]));
    gateway.reload(shop(Manifest::deployment("shop", [new.address])));

    assert_only(&gateway, "new");
}

#[test]
fn a_drained_port_that_no_rule_dials_is_an_error() {
    let check = |entry: &str| {
        let backend = Manifest::deployment("shop", ["127.0.0.9"]).spec("drain", entry);
        Folder::with(yaml![Manifest::route("shop", [Rule::host(HOST).at_port("shop", 9441)]), backend])
            .check()
    };
    check("127.0.0.9:9441").exits(0).prints("0 warnings");
    check("127.0.0.9:9442").exits(1).says("a port that no rule dials");
}
