//! Destinations that serve only while the others can't.

use std::net::SocketAddr;

use serde_json::{Value, json};

use crate::draining::{HOST, assert_only, wait_for_state};
use crate::harness::*;
use crate::http_checks::{Responder, check_at};

fn pair(main: Manifest, spare: Manifest) -> String {
    yaml![Manifest::route("shop", [Rule::host(HOST).to("main").to("spare").marked("standby")]), main, spare]
}

fn unchecked(main: &[SocketAddr], spare: SocketAddr) -> String {
    pair(Manifest::deployment("main", main), Manifest::deployment("spare", [spare]))
}

#[test]
fn a_standby_gets_nothing_while_one_primary_endpoint_works() {
    let main = Backend::named("main");
    let spare = Backend::manual();
    let gateway = Gateway::start(unchecked(&[free_address(), main.address, free_address()], spare.address));

    assert_only(&gateway, "main");
    spare.assert_not_dialled();
}

#[test]
fn another_primary_destination_comes_before_a_standby() {
    let other = Backend::named("other");
    let spare = Backend::manual();
    let rule = Rule::host(HOST).to("spare").marked("standby").to("dead").weighted("other", 1);
    let gateway = Gateway::start(yaml![
        Manifest::route("shop", [rule]),
        Manifest::deployment("spare", [spare.address]),
        Manifest::deployment("dead", [free_address()]),
        Manifest::deployment("other", [other.address]),
    ]);

    assert_only(&gateway, "other");
    spare.assert_not_dialled();
}

#[test]
fn many_dead_endpoints_do_not_hide_a_working_primary() {
    let main = Backend::named("main");
    let spare = Backend::manual();
    let endpoints: Vec<_> = (0..20).map(|_| free_address()).chain([main.address]).collect();
    let gateway = Gateway::start(unchecked(&endpoints, spare.address));

    assert_only(&gateway, "main");
    spare.assert_not_dialled();
}

#[test]
fn it_takes_over_at_once_and_gets_nothing_new_once_a_primary_is_back() {
    let address = free_address();
    let spare = Backend::named("spare");
    let gateway = Gateway::start(unchecked(&[address], spare.address));
    let hello = Hello::to(HOST).bytes();
    let held = gateway.open(&hello);
    assert_eq!(held.greeting().unwrap(), "spare");
    held.expect(hello);
    assert_only(&gateway, "spare");

    let _main = Backend::named_at(address, "main");
    wait_for_state(&gateway, address, "healthy");

    assert_only(&gateway, "main");
    held.send("still here");
    held.expect("still here");
}

#[test]
fn the_healthy_come_first_and_among_equals_the_primary() {
    let [main, spare] = ["main", "spare"].map(Backend::named);
    let [main_check, spare_check] = [Responder::start(), Responder::start()];
    let last_resort = |name, backend: &Backend, responder| {
        let mut check = check_at(responder);
        check["lastResort"] = true.into();
        Manifest::deployment(name, [backend.address]).spec("healthCheck", check)
    };
    let gateway = Gateway::start(pair(
        last_resort("main", &main, &main_check),
        last_resort("spare", &spare, &spare_check),
    ));
    wait_for_state(&gateway, main.address, "healthy");
    assert_only(&gateway, "main");

    main_check.set_status(503);
    wait_for_state(&gateway, main.address, "unhealthy");
    assert_only(&gateway, "spare");

    spare_check.set_status(503);
    wait_for_state(&gateway, spare.address, "unhealthy");
    assert_only(&gateway, "main");

    drop(main);
    assert_only(&gateway, "spare");
}

#[test]
fn standbys_share_among_themselves() {
    let [first, second] = ["first", "second"].map(Backend::named);
    let rule = Rule::host(HOST).to("dead").to("first").marked("standby").to("second").marked("standby");
    let gateway = Gateway::start(yaml![
        Manifest::route("shop", [rule]),
        Manifest::deployment("dead", [free_address()]),
        Manifest::deployment("first", [first.address]),
        Manifest::deployment("second", [second.address]),
    ]);

    let answers: Vec<_> = (0..100).map(|_| gateway.who_serves(HOST)).collect();

    // Six standard deviations around 50.
    for name in ["first", "second"] {
        let count = answers.iter().filter(|answer| *answer == name).count();
        assert!((20..=80).contains(&count), "{name} got {count} of 100");
    }
}

#[test]
fn it_serves_while_the_primary_is_drained_or_has_no_address() {
    let main = Backend::manual();
    let spare = Backend::named("spare");
    let dns = Nameserver::start();
    let reserve = Manifest::deployment("spare", [spare.address]);
    let drained = Manifest::deployment("main", [main.address]).spec("drain", [main.address.to_string()]);
    let gateway = Gateway::options()
        .args(&["--nameserver", &dns.address.to_string()])
        .start(pair(drained, reserve.clone()));
    assert_only(&gateway, "spare");

    gateway.reload(pair(Manifest::deployment("main", ["gone.test.:443"]), reserve.clone()));
    assert_only(&gateway, "spare");

    let rule = Rule::host(HOST).to("main").marked("drain").to("spare").marked("standby");
    let primary = Manifest::deployment("main", [main.address]);
    gateway.reload(yaml![Manifest::route("shop", [rule]), primary, reserve]);
    assert_only(&gateway, "spare");
    main.assert_not_dialled();
}

#[test]
fn explain_and_status_show_it() {
    let gateway = Gateway::start(unchecked(&[free_address()], free_address()));
    let column = |destinations: &Value, field: &str| json!([destinations[0][field], destinations[1][field]]);

    let explained = gateway.folder.snigate(&["explain", "--json", HOST]).json();
    assert_eq!(column(&explained["destinations"], "standby"), json!([false, true]));
    assert_eq!(column(&explained["destinations"], "share"), json!([1.0, 0.0]));
    gateway.folder.snigate(&["explain", HOST]).prints("standby");
    let status = gateway.json("/status");
    assert_eq!(column(&status["routes"][0]["rules"][0]["destinations"], "standby"), json!([null, true]));
}

#[test]
fn backup_is_pointed_to_standby() {
    let manifests = unchecked(&[free_address()], free_address()).replace("standby:", "backup:");

    Folder::with(manifests).check().exits(1).says("`standby");
}
