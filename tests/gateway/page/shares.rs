//! Routes and Explain give the same shares.

use serde_json::{Value, json};

use crate::harness::*;

/// The `share` and the `shareNow` of each of the host's destinations, on which `/status` and `/explain` must agree.
#[track_caller]
fn shares(gateway: &Gateway, host: &str) -> Vec<[f64; 2]> {
    let read = |rule: &Value| -> Vec<_> {
        let pair = |to: &Value| ["share", "shareNow"].map(|key| to[key].as_f64().unwrap());
        rule["destinations"].as_array().unwrap().iter().map(pair).collect()
    };
    let in_routes = read(&gateway.json(&format!("/status?q={host}"))["routes"][0]["rules"][0]);
    assert_eq!(in_routes, read(&gateway.json(&format!("/explain?host={host}"))), "{host}");
    in_routes
}

fn manifests(live: &Backend) -> String {
    let route = |name: &str, rule: fn(Rule) -> Rule| {
        Manifest::route(name, [rule(Rule::host(&format!("{name}.test")))])
    };
    yaml![
        route("emptied", |rule| rule.to("live").to("emptied")),
        route("drained", |rule| rule.to("live").to("dead").marked("drain")),
        route("relieved", |rule| rule.to("emptied").to("live").marked("standby")),
        route("failed", |rule| rule.to("dead").to("live").marked("standby")),
        route("halved", |rule| rule.to("dead").to("live")),
        route("closed", |rule| rule.to("emptied")),
        Manifest::deployment("live", [live.address]),
        Manifest::deployment("dead", [free_address()]),
        Manifest::deployment("emptied", ["127.0.0.1:1"]).spec("drain", ["127.0.0.1:1"])
    ]
}

#[test]
fn status_and_explain_agree() {
    let live = Backend::named("live");
    let enforced = Domain::new("lax", "lax.test").enforced().at(live.address);
    let gateway = Gateway::options().builtin_ca().start(manifests(&live) + &enforced);
    assert_eq!(["failed.test", "lax.test"].map(|host| gateway.who_serves(host)), ["live", "nobody"]);

    assert_eq!(shares(&gateway, "emptied.test"), [[1.0, 1.0], [0.0, 0.0]]);
    assert_eq!(shares(&gateway, "drained.test"), [[1.0, 1.0], [0.0, 0.0]]);
    assert_eq!(shares(&gateway, "relieved.test"), [[0.0, 0.0], [1.0, 1.0]]);
    assert_eq!(shares(&gateway, "failed.test"), [[1.0, 0.0], [0.0, 1.0]]);
    assert_eq!(shares(&gateway, "halved.test"), [[0.5, 0.0], [0.5, 1.0]]);
    assert_eq!(shares(&gateway, "closed.test"), [[0.0, 0.0]]);
    assert_eq!(shares(&gateway, "lax.test"), [[0.0, 0.0]]);
}

#[test]
#[ignore = "needs chromium"]
fn the_page_shows_the_same_shares_in_both_places() {
    let live = Backend::named("live");
    let gateway = Gateway::start(manifests(&live));
    assert_eq!(gateway.who_serves("failed.test"), "live");
    let mut page = Browser::open(&gateway, "", 1280);
    for (host, in_routes, in_explain) in [
        ("emptied.test", "→ emptied\n– (set 0%)", "  0% to emptied"),
        ("failed.test", "→ live\n– (set 0%, standby; 100% now)", "), standby; 100% now"),
    ] {
        page.type_in("#search", host);
        page.wait_for("#routes-note", "1 found");
        page.type_in("[name=host]", host);
        page.press("Enter");
        page.wait_for("#routes", in_routes);
        page.wait_for("#explanation", in_explain);
    }
}

#[test]
#[ignore = "needs chromium"]
fn the_states_of_endpoints_are_shown_worst_first_and_decide_the_shares() {
    let live = Backend::named("live");
    let silent = Backend::manual();
    let closing = Backend::scripted(drop);
    let checked = |name: &str, port: u16, last_resort: bool| {
        let check = json!({"protocol": "http", "port": port, "interval": "1h", "timeout": "1h", "lastResort": last_resort});
        Manifest::deployment(name, [live.address]).spec("healthCheck", check)
    };
    let rule = |name: &str| Rule::host(&format!("{name}.test")).to(name);
    let gateway = Gateway::start(yaml![
        Manifest::route("a", [rule("idle").to("unchecked").to("unhealthy").to("spare")]),
        Manifest::route("b", [rule("unhealthy")]),
        Manifest::route("c", [rule("spare").to("unhealthy")]),
        Manifest::route("d", [rule("closing")]),
        Manifest::deployment("idle", [live.address]),
        Manifest::deployment("closing", [closing.address]),
        checked("unchecked", silent.address.port(), false),
        checked("unhealthy", closing.address.port(), false),
        checked("spare", closing.address.port(), true)
    ]);
    assert_eq!(gateway.who_serves("closing.test"), "nobody");
    gateway.wait_for_metric("snigate_endpoints", &[("state", "unhealthy")], 2);

    assert_eq!(shares(&gateway, "idle.test"), [[0.25, 1.0], [0.25, 0.0], [0.25, 0.0], [0.25, 0.0]]);
    assert_eq!(shares(&gateway, "unhealthy.test"), [[1.0, 0.0]]);
    assert_eq!(shares(&gateway, "spare.test"), [[0.5, 1.0], [0.5, 0.0]]);
    assert_eq!(shares(&gateway, "closing.test"), [[1.0, 1.0]]);
    let mut page = Browser::open(&gateway, "host=unhealthy.test", 1280);
    page.wait_for("#explanation", "Failing: no endpoint passes its health check");
    let states =
        "[...document.querySelectorAll('#endpoints td[data-heading=State]')].map(cell => cell.innerText)";
    let mut states: Vec<String> = serde_json::from_value(page.eval(states)).unwrap();
    // The first backend is failing, or rests if the gateway has tried a hello of its own there by now.
    assert!(["● failing", "● resting"].contains(&&*states.remove(0)));
    assert_eq!(states, ["● unhealthy\na last resort", "● unhealthy", "● unchecked", "● untried"]);
}
