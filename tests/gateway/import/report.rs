//! What the report says, and the exit status.

use serde_json::json;

use super::{Imported, haproxy, nginx};
use crate::harness::*;

fn with_a_source_address() -> String {
    nginx("a.test 10.0.0.1:443;", "access_log off;\nproxy_bind 192.0.2.7;")
}

#[test]
fn it_counts_what_was_carried_and_then_gives_each_line_that_was_not() {
    let source = nginx("a.test 10.0.0.1:443;", "access_log off;\nproxy_download_rate 1m;");

    let Imported { output, .. } = Imported::whole("nginx.conf", source);

    let expected = "\
carried: 7 directives (1 listen, 1 map, 1 map entry, 1 proxy_pass, 1 server, 1 ssl_preread, 1 stream)
no bearing on traffic: 1 directive (1 access_log)
left behind: 1 directive

left behind: snigate doesn't limit a connection's bandwidth
  --> nginx.conf:10: proxy_download_rate 1m
   = help: shape the traffic with `tc`

ok: the TCP and passthrough parts came over whole, and pass `snigate check`; see to what is left behind before you switch
";
    assert_eq!(output.stderr, expected);
}

#[test]
fn the_json_has_the_same() {
    let text = Imported::of("nginx.conf", with_a_source_address(), &["--partial"]).output;
    let json =
        Imported::of("nginx.conf", with_a_source_address(), &["--partial", "--json"]).output.exits(1).json();

    assert_eq!(
        [&json["from"], &json["whole"], &json["manifests"]],
        [&json!("nginx"), &json!(false), &json!(text.stdout)]
    );
    assert_eq!([&json["counts"]["leftBehind"], &json["carried"]["listen"]], [1, 1]);
    let [finding] = &json["leftBehind"].as_array().unwrap()[..] else { panic!("{json}") };
    let [reason, help] = ["reason", "help"].map(|key| finding[key].as_str().unwrap());
    let expected = json!({
        "file": "nginx.conf", "line": 10, "directive": "proxy_bind 192.0.2.7", "reason": reason, "help": help, "blocking": true,
    });
    assert_eq!(*finding, expected);
    text.reports(&format!(
        "error: left behind: {reason}\n  --> nginx.conf:10: proxy_bind 192.0.2.7\n   = help: {help}\n"
    ));
    text.reports(json["verdict"].as_str().unwrap());
}

#[test]
fn the_json_of_a_failure_has_no_manifests() {
    let output = Imported::of("nginx.conf", with_a_source_address(), &["--json"]).output;

    assert_eq!(output.exits(1).json()["manifests"], json!(null));
}

#[test]
fn what_stays_in_the_old_proxy_is_reported_and_fails_nothing() {
    let by_nginx = nginx("a.test 10.0.0.1:443;", "")
        + "http { include mime.types; server { listen 80; } }\ninclude /no/such/modules/*.conf;";
    let by_haproxy = haproxy("default_backend a")
        + "frontend ends\nbind :8443 ssl crt site.pem\ndefault_backend b\nlisten stats\nmode http\nbind :8404\nstats enable";

    let output = Imported::whole("nginx.conf", by_nginx).output;
    output
        .reports("so this stays in nginx")
        .reports("To put it behind snigate")
        .reports("outside `stream`, is missing");
    let output = Imported::whole("haproxy.cfg", by_haproxy).output;
    output.reports("so it stays in HAProxy").reports("page of statistics");
    assert!(!output.stdout.contains("8443") && !output.stdout.contains("8404"), "{output}");
}

#[test]
fn a_file_with_nothing_to_take_over_fails() {
    let output = Imported::of("nginx.conf", "events {}\nhttp { server { listen 80; } }", &[]).output;

    assert_eq!(output.exits(1).reports("no TCP or passthrough listener").stdout, "");
}

#[test]
fn manifests_that_cant_be_written_fail() {
    let folder = Folder::empty();
    folder.write("nginx.conf", nginx("a.test 10.0.0.1:443;", ""));

    let output = run(&mut crate::manual::shell(&folder, "snigate import nginx.conf > /dev/full"));

    output.exits(1).reports("can't write the manifests");
}
