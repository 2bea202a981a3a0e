//! The answers of a real nameserver.

use super::*;

/// It has no upstream server, so it knows only these records and the folder's file `hosts`.
fn dnsmasq(folder: &Folder, address: SocketAddr, records: &[String]) -> Process {
    let mut command = namespace::on(None, "dnsmasq");
    command
        .args(["--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts", "--bind-interfaces"])
        .args(["--local=/test/", "--local-ttl=0"])
        .args([format!("--listen-address={}", address.ip()), format!("--port={}", address.port())])
        .arg(format!("--addn-hosts={}", folder.path("hosts").display()))
        .args(records);
    let process = Process::spawn(&mut command);
    wait_until("dnsmasq", || is_listening(address));
    process
}

#[test]
#[ignore = "needs dnsmasq"]
fn aliases_and_mixed_and_changing_answers_are_judged_by_their_addresses() {
    let [first, second, barred] = addresses();
    let _servers = [Backend::named_at(first, "first"), Backend::named_at(second, "second")];
    let never = Backend::listen(barred, 8);
    let folder = Folder::empty();
    let moving_to = |server: SocketAddr| {
        let lines =
            [(server, "moving"), (first, "end"), (barred, "bad"), (barred, "mixed"), (second, "mixed")];
        folder.replace("hosts", lines.map(|(at, name)| format!("{} {name}.sites.test\n", at.ip())).concat());
    };
    moving_to(first);
    let aliases = [("www", "middle"), ("middle", "end"), ("sly", "slyer"), ("slyer", "bad")];
    let aliases = aliases.map(|(name, target)| format!("--cname={name}.sites.test,{target}.sites.test"));
    let address = free_address();
    let dnsmasq = dnsmasq(&folder, address, &aliases);
    let backend = sni_at(first).spec("reach", [first, second].map(|server| server.ip().to_string()));
    let gateway = asking(address).args(&["--access-log=log"]).start(sites(backend));

    assert_eq!(fate(&gateway, HOST), "first");
    assert_denied(fate(&gateway, "sly.sites.test"), "outside `reach`");
    assert_eq!(["mixed.sites.test"; 4].map(|host| fate(&gateway, host)), ["second"; 4]);
    assert_eq!(verdicts(&gateway, "mixed.sites.test").len(), 2);
    assert!(fate(&gateway, "unknown.sites.test").contains("no such name"));

    // Every answer has a TTL of 0.
    assert_eq!(fate(&gateway, "moving.sites.test"), "first");
    for (server, expected) in [(barred, "denied"), (second, "second")] {
        moving_to(server);
        dnsmasq.signal(Signal::HUP);
        wait_until(expected, || fate(&gateway, "moving.sites.test").starts_with(expected));
    }
    never.assert_not_dialled();
}
