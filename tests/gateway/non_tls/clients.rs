//! `client` on an entry.

use super::entries::{backends, listing, taker};
use super::*;

const OFFICE: &str = "10.0.0.0/8";
const DESK: &str = "10.1.0.0/16";

fn servers() -> String {
    yaml![Manifest::deployment("a", ["127.0.0.1:1"]), Manifest::deployment("b", ["127.0.0.1:2"])]
}

fn to(backend: &str) -> Value {
    json!({"deploymentConfig": backend})
}

fn from(clients: &str, backend: &str) -> Value {
    json!({"client": clients, "deploymentConfig": backend})
}

fn refusing(clients: &str) -> Value {
    json!({"client": clients, "refuse": true})
}

fn with(mut entry: Value, field: &str, value: &str) -> Value {
    entry[field] = value.into();
    entry
}

#[test]
fn other_clients_go_on_to_the_next_entry() {
    let (_backends, manifests) = backends(&["shell", "long", "inner", "rest"]);
    let entries = json!([
        {"protocol": "ssh", "client": "127.0.7.0/24", "deploymentConfig": "shell"},
        {"startsWith": "HELLO", "client": "127.0.7.1", "deploymentConfig": "long"},
        {"client": ["127.0.7.0/24", "127.0.8.0/24"], "deploymentConfig": "inner"},
        {"deploymentConfig": "rest"},
    ]);
    let gateway = Gateway::start(yaml![listing(entries).spec("helloTimeout", "1h"), manifests]);
    let from = |network, bytes: &str| {
        let client = Peer::connect_from([127, 0, network, 1], gateway.address);
        client.send(bytes);
        taker(&client, bytes.as_bytes())
    };
    assert_eq!([7, 8, 9].map(|network| from(network, BANNER)), ["shell", "inner", "rest"]);
    assert_eq!([from(7, "HELLO"), from(7, "?")], ["long", "inner"]);
    // Nobody is waited for on account of another client's entry.
    assert_eq!([from(8, "HEL"), from(9, "HEL")], ["inner", "rest"]);

    assert!(gateway.json("/status").to_string().contains("ssh from 127.0.7.0/24"));
    gateway.ask(&["explain", HOST, "--live"]).prints("ssh from 127.0.7.0/24 goes to shell");
    gateway.ask(&["diff", "--fail-on-widening"]).exits(0);
}

#[test]
fn each_client_waits_out_its_own_silence() {
    let (_backends, manifests) = backends(&["a", "b", "shop"]);
    let entries = json!([
        with(from("192.0.2.1", "a"), "afterSilence", "50ms"),
        with(from("192.0.2.0/24", "b"), "afterSilence", "200ms"),
    ]);
    let ingress = listing(entries).spec("helloTimeout", "1m").spec("acceptProxyProtocol", "127.0.0.0/8");
    let route = Manifest::route("shop", [Rule::host(HOST).to("shop")]);
    let gateway = Gateway::start(yaml![ingress, manifests, route]);
    let open = |client| gateway.open(format!("PROXY TCP4 {client} 192.0.2.2 1 2\r\n"));
    let [unlisted, second, first] = ["198.51.100.1", "192.0.2.9", "192.0.2.1"].map(open);
    assert_eq!([taker(&first, b""), taker(&second, b"")], ["a", "b"]);
    let hello = Hello::to(HOST).bytes();
    unlisted.send(&hello);
    assert_eq!(taker(&unlisted, &hello), "shop");
}

#[test]
fn a_list_loads_unless_its_client_can_be_got_round() {
    let check = |entries: &[Value]| {
        Folder::with(yaml![listing(json!(entries)), servers()]).snigate(&["check", "--strict"])
    };
    let ssh = |entry| with(entry, "protocol", "ssh");
    let after = |time, entry| with(entry, "afterSilence", time);
    for entries in [
        [from(OFFICE, "a"), to("b")],
        [from(DESK, "a"), from(OFFICE, "b")],
        [from(OFFICE, "a"), with(to("b"), "allow", "192.0.2.0/24")],
        [after("1s", refusing(OFFICE)), after("1s", to("a"))],
        [refusing(OFFICE), after("1s", from("192.0.2.0/24", "a"))],
    ] {
        check(&entries).exits(0);
    }
    for (entries, cause) in [
        (&[to("b"), from(OFFICE, "a")][..], "always takes its clients"),
        (&[from(OFFICE, "a"), refusing(DESK)], "always takes its clients"),
        (&[from(OFFICE, "a"), to("a")], "can still reach"),
        (&[ssh(refusing(OFFICE)), ssh(to("a")), to("a")], "can still reach"),
        (&[refusing(OFFICE), after("1s", to("a"))], "by saying nothing"),
        (&[after("2s", refusing(OFFICE)), after("1s", from(DESK, "a"))], "by saying nothing"),
        (&[json!({"client": [], "deploymentConfig": "a"})], "`client` is empty"),
        (&[json!({"client": null, "deploymentConfig": "a"})], "`client` is empty"),
        (&[from("10.0.0.5/8", "a")], "not a network"),
        (&[with(to("a"), "src", OFFICE)], "did you mean `client`"),
    ] {
        check(entries).exits(1).says(cause);
    }
}

#[test]
fn it_keeps_clients_from_a_guarded_name_as_allow_and_deny_do() {
    // Behind NAT64, `deny` and `client` agree only on public networks.
    const PUBLIC: &str = "11.0.0.0/8";
    let check = |guard, entries: &[Value]| {
        let route = Manifest::route("shop", [Rule::host(HOST).to("a").action(guard, PUBLIC)]);
        Folder::with(yaml![listing(json!(entries)), servers(), route]).check()
    };
    check("allow", &[from("11.1.0.0/16", "a"), to("b")]).exits(0);
    check("deny", &[refusing(PUBLIC), to("a")]).exits(0);
    check("allow", &[from("10.0.0.0/7", "a")]).exits(1).says("can still reach it");
    check("allow", &[from(PUBLIC, "b"), to("a")]).exits(1).says("can still reach it");
    check("deny", &[refusing("11.1.0.0/16"), to("a")]).exits(1).says("can still reach it");
    check("deny", &[with(refusing(PUBLIC), "protocol", "ssh"), to("a")]).exits(1).says("can still reach it");
}

#[test]
fn diff_marks_more_clients_as_a_widening() {
    let diff = |before: &Value, after: &Value| {
        let folder = Folder::with(yaml![listing(after.clone()), servers()]);
        folder.write("old/main.yaml", yaml![listing(before.clone()), servers()]);
        folder.snigate(&["diff", "--against", "old", "--fail-on-widening"])
    };
    for (narrow, wide) in [
        (from(DESK, "a"), from(OFFICE, "a")),
        (from(OFFICE, "a"), to("a")),
        (with(from(OFFICE, "a"), "protocol", "ssh"), with(to("a"), "protocol", "ssh")),
        (json!([refusing(OFFICE), to("a")]), json!([refusing(DESK), to("a")])),
        (json!([refusing(OFFICE), to("a")]), to("a")),
    ] {
        diff(&narrow, &wide).exits(1).prints("WIDENS");
        diff(&wide, &narrow).exits(0);
    }
    let inner = |clients| json!([from(clients, "a"), to("b")]);
    diff(&inner(DESK), &inner(OFFICE)).exits(1).prints("for clients such as 10.0.0.0");
    diff(&from(OFFICE, "a"), &to("b")).exits(1).prints("WIDENS");

    let waiting =
        |time| json!([with(from(DESK, "a"), "afterSilence", "1s"), with(to("b"), "afterSilence", time)]);
    diff(&waiting("2s"), &waiting("3s")).exits(0).prints("3s from any client");
}

#[test]
fn a_file_that_has_lost_it_with_its_end_is_refused() {
    let head = yaml![servers(), listing(json!([to("a")]))];
    let gateway = Gateway::start(format!("{head}    client: {OFFICE}\n"));
    gateway.reload_refused(head);
    gateway.wait_for_log("cut short");
}
