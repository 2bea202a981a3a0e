//! The manifests mean what the source does. `differential` shows that with traffic, and needs the real proxies.

use serde_json::json;

use super::{Imported, haproxy, nginx, samples, sniproxy};
use crate::harness::*;

#[test]
fn the_sample_of_nginx() {
    let [(name, source), ..] = samples();
    let shop = "10.0.0.5:8443 10.0.0.7:8443 10.0.0.6:8443 10.0.0.8:8443";
    Imported::whole(name, source).leads(&[
        ("--ingress port-443 shop.example.com", shop),
        ("--ingress port-443 a.b.shop.example.com", shop),
        ("--ingress port-443 shop.example.com --client 198.51.100.1", ""),
        ("--ingress port-443 shop.example.com --alpn acme-tls/1", "unix:/run/acme.sock"),
        ("--ingress port-443 admin.example.com --client 10.1.0.1", "10.0.1.5:8443 [2001:db8::5]:8443"),
        ("--ingress port-443 admin.example.com --client 10.9.0.1", ""),
        ("--ingress port-443 mail.example.net", "mail.internal:465"),
        ("--ingress port-443 www.example.org", "$sni:443"),
        ("--ingress port-443 db-7.example.com", "db$1.internal:5432"),
        ("--ingress port-443 notexample.org", ""),
        ("--ingress port-5001 --client 10.1.2.3", "10.0.2.5:5001"),
        ("--ingress port-5001 --client 10.1.2.4", ""),
        ("--ingress port-5000 --client 10.2.0.1", "10.0.2.5:5000"),
        ("--ingress port-5000 --client 192.0.2.1", ""),
    ]);
}

#[test]
fn the_sample_of_haproxy() {
    let [_, (name, source), _] = samples();
    Imported::whole(name, source).leads(&[
        ("--ingress edge admin.example.com --client 10.1.0.1", "10.0.1.5:8443"),
        ("--ingress edge admin.example.com --client 192.0.2.1", ""),
        ("--ingress edge api.example.com --client 192.0.2.1", "api.internal:443 10.0.3.6:1443"),
        ("--ingress edge api.example.com --client 10.7.0.1", "10.0.3.7:443"),
        ("--ingress edge mail2.example.net", "10.0.4.5:465"),
        ("--ingress edge www.example.org --client 10.1.0.1", "$sni:443"),
        ("--ingress edge www.example.org --client 192.0.2.1", ""),
    ]);
}

#[test]
fn the_sample_of_sniproxy() {
    let [.., (name, source)] = samples();
    Imported::whole(name, source).leads(&[
        ("--ingress port-443 shop.example.com", "10.0.0.5:8443"),
        ("--ingress port-443 example.org", "$sni:443"),
        ("--ingress port-443 db42.example.com", "[2001:db8::5]:5432"),
        ("--ingress port-443 my-examplexnet.org", "unix:/run/net.sock"),
        ("--ingress port-443 other.test", "10.0.0.9:8443"),
    ]);
}

#[test]
fn a_plain_map_becomes_a_host_map_with_the_sources_lines() {
    let map = "hostnames;\n.a.test 10.0.0.1:443;\n~(^|\\.)b\\.test$ 10.0.0.2:443;";

    let imported = Imported::whole("nginx.conf", nginx(map, "proxy_connect_timeout 5s;"));

    imported.output.prints("kind: HostMap").prints(
        "    a.test: 10.0.0.1:443  # nginx.conf:4\n    \"*.a.test\": 10.0.0.1:443  # nginx.conf:4\n\
         \x20   b.test: 10.0.0.2:443  # nginx.conf:5\n    \"*.b.test\": 10.0.0.2:443  # nginx.conf:5\n",
    );
}

#[test]
fn nginx_takes_the_most_specific_name_and_the_others_the_first() {
    let by_nginx = nginx("hostnames;\n*.a.test 10.0.0.1:443;\nx.a.test 10.0.0.2:443;", "");
    let by_haproxy =
        haproxy("use_backend a if { req.ssl_sni -m end .a.test }\nuse_backend b if { req.ssl_sni x.a.test }");
    let by_sniproxy = sniproxy("\\\\.a\\\\.test$ 10.0.0.1\n^x\\\\.a\\\\.test$ 10.0.0.2");

    Imported::whole("nginx.conf", by_nginx)
        .leads(&[("x.a.test", "10.0.0.2:443"), ("y.a.test", "10.0.0.1:443")]);
    Imported::whole("haproxy.cfg", by_haproxy).leads(&[("x.a.test", "10.0.0.1:443"), ("a.test", "")]);
    Imported::whole("sniproxy.conf", by_sniproxy).leads(&[("x.a.test", "10.0.0.1:443"), ("a.test", "")]);
}

#[test]
fn an_end_without_a_dot_is_carried_exactly_with_the_narrower_form_in_a_note() {
    let imported =
        Imported::whole("haproxy.cfg", haproxy("use_backend a if { req.ssl_sni -i -m end a.test }"));

    imported.leads(&[("a.test", "10.0.0.1:443"), ("data.test", "10.0.0.1:443"), ("a.test.org", "")]);
    imported.output.reports(r#"the narrower form is `sniHost: [a.test, "*.a.test"]`"#);
}

#[test]
fn a_name_that_matched_in_one_case_has_a_note() {
    let note = "only in the case in which it is written";
    let with = |flag| {
        Imported::whole("haproxy.cfg", haproxy(&format!("use_backend a if {{ req.ssl_sni {flag} a.test }}")))
    };

    with("").output.reports(note);
    assert!(!with("-i").output.stderr.contains(note));
}

#[test]
fn weights_keep_their_proportion_and_servers_their_roles() {
    let servers = "server big 10.0.1.1:443 weight 255\nserver none 10.0.1.2:443 weight 0\nserver spare 10.0.1.3:443 backup";

    let answer = Imported::whole("haproxy.cfg", haproxy("default_backend c") + servers).explain("a.test");

    let destinations = answer["destinations"].as_array().unwrap();
    let having = |endpoint| destinations.iter().filter(move |it| it["endpoints"][0] == endpoint);
    let share = |endpoint| having(endpoint).map(|it| it["share"].as_f64().unwrap()).sum::<f64>();
    assert_eq!([share("10.0.0.3:443"), share("10.0.1.1:443")], [1.0 / 256.0, 255.0 / 256.0]);
    assert_eq!(having("10.0.0.3:443").next().unwrap()["draining"], json!(["10.0.1.2:443"]));
    assert_eq!(having("10.0.1.3:443").next().unwrap()["standby"], true);
}

#[test]
fn the_sources_default_timeouts_are_written_out() {
    let by_nginx = Imported::whole("nginx.conf", nginx("a.test 10.0.0.1:443;", ""));
    let by_haproxy = Imported::whole("haproxy.cfg", haproxy("use_backend a if { req.ssl_sni -i a.test }"));

    by_nginx.output.prints("helloTimeout: 30s").prints("idleTimeout: 10m").prints("connectTimeout: 1m");
    by_haproxy.output.prints("helloTimeout: 5s").prints("idleTimeout: 0s");
}

#[test]
fn a_server_that_only_answers_takes_no_other_of_its_address_along() {
    let source = "stream { ssl_preread on;\nserver { listen 443 default_server; return ''; }\n\
                  server { listen 443; server_name a.test; proxy_pass 10.0.0.1:443; } }";
    let encrypting = source.replace("return ''", "proxy_ssl on; proxy_pass 10.0.0.2:443");
    let expected = [("a.test", "10.0.0.1:443"), ("b.test", "")];

    Imported::whole("nginx.conf", source).leads(&expected);
    Imported::partial("nginx.conf", &encrypting, "snigate never encrypts").leads(&expected);
}

#[test]
fn a_pattern_loses_the_optional_port_and_path_that_no_name_has() {
    let rule = r"use_backend a if { req.ssl_sni -i -m reg ^a\.test(:[0-9]+)?(/.*)?$ }";

    Imported::whole("haproxy.cfg", haproxy(rule)).output.prints("    a.test: 10.0.0.1:443");
}

#[test]
fn a_threshold_past_the_gateways_is_cut_to_it() {
    let source = haproxy("default_backend c") + "server two 10.0.0.4:443 check fall 1800";

    Imported::whole("haproxy.cfg", source)
        .output
        .prints("unhealthyThreshold: 1000")
        .reports("at most 1,000 results");
}

#[test]
fn a_map_of_clients_takes_the_longest_prefix() {
    let folder = Folder::empty();
    folder.write(
        "haproxy.cfg",
        haproxy("use_backend %[src,map_ip(clients.map,a)] if { req.ssl_sni -i a.test }"),
    );
    folder.write("clients.map", "10.0.0.0/8 b\n10.1.0.0/16 c\n10.1.1.0/24 a\n");

    Imported::within(folder, "haproxy.cfg", &[]).leads(&[
        ("a.test --client 10.0.0.1", "10.0.0.2:443"),
        ("a.test --client 10.1.0.1", "10.0.0.3:443"),
        ("a.test --client 10.1.1.1", "10.0.0.1:443"),
        ("a.test --client 192.0.2.1", "10.0.0.1:443"),
    ]);
}

#[test]
fn a_table_of_loose_patterns_for_both_ports_becomes_one_ingress() {
    let table: String = (0..20).map(|n| format!("site{n}.test *\n")).collect();

    let imported = Imported::whole("sniproxy.conf", sniproxy(&table) + "listener 80 {\nprotocol http\n}\n");

    imported.output.prints("httpListen").prints("httpPort: 80");
    imported.leads(&[("www.site19.test", "$sni:443"), ("site20.test", "")]);
}
