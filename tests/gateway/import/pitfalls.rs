//! Where a source's directive doesn't do what it seems to, the import follows the proxy, or fails and says why.

use super::{Imported, haproxy, nginx, sniproxy};
use crate::harness::*;

const A: &str = "10.0.0.1:443";
const B: &str = "10.0.0.2:443";

fn behind_a_balancer(rules: &str) -> String {
    haproxy(rules).replace("bind :443", "bind :443 accept-proxy")
}

#[test]
fn a_wildcard_never_takes_the_connections_of_one_address() {
    let other = "server { listen 444; proxy_pass 10.0.0.3:443; }";
    let by_nginx = |own: &str| {
        format!("server {{ listen 443; proxy_pass {A}; }} server {{ listen 192.0.2.1:443{own}; }} {other}")
    };
    let by_haproxy = |own: &str| {
        format!(
            "listen a\nbind :443\nserver a {A}\nlisten b\nbind 192.0.2.1:443 {own}\nlisten c\nbind :444\nserver c {B}"
        )
    };
    let sources = [
        ("nginx.conf", by_nginx("; deny 10.0.0.0/8; proxy_pass 10.0.0.2:443")),
        ("nginx.conf", by_nginx("; return no")),
        ("nginx.conf", by_nginx(" frobnicate")),
        ("haproxy.cfg", by_haproxy("interface lo")),
        ("haproxy.cfg", by_haproxy("ssl crt a.pem")),
    ];
    for (name, source) in sources {
        let Imported { output, .. } =
            Imported::partial(name, &source, "would also take the connections to `192.0.2.1:443`");
        assert!(!output.stdout.contains(A), "{output}");
    }
}

#[test]
fn what_haproxy_judges_and_snigate_cant_fails() {
    let resolving = |rule: &str| {
        let rules = "tcp-request content do-resolve(sess.ip,default) req.ssl_sni\ntcp-request content set-dst var(sess.ip)";
        haproxy(&format!("{rules}\ntcp-request content {rule}\ndefault_backend any"))
            + "backend any\nserver any 0.0.0.0:443"
    };
    let exempting = "stick-table type ip size 1k store conn_cur\ntcp-request connection accept if { src 10.0.0.0/8 }\n\
                     tcp-request connection track-sc0 src\ntcp-request content reject if { sc0_conn_cur gt 5 }";
    let sources = [
        (resolving("reject if { dst 203.0.113.0/24 }"), "this comparison"),
        (resolving("reject unless { var(sess.ip) -m ip 10.0.0.0/8 }"), "only to private addresses"),
        (behind_a_balancer("use_backend a if { dst_port 443 }"), "the destination that a PROXY header names"),
        (behind_a_balancer("tcp-request connection set-var(sess.peer) src"), "judges the peer"),
        (haproxy("use_backend a if { req.ssl_alpn -m found }"), "this comparison"),
        (
            haproxy(
                "tcp-request content set-var(sess.p) req.ssl_alpn\nuse_backend a if { var(sess.p) -m str h2 }",
            ),
            "its variable",
        ),
        (haproxy("tcp-request session accept if { req.ssl_sni a.test }"), "has read nothing"),
        (haproxy("tcp-request content reject if { req.ssl_ver 3.2 }"), "this comparison"),
        (haproxy("use_backend %[req.ssl_sni]_%fp"), "a log format's alias"),
        (
            haproxy("use_backend a if { hdr(host) -i a.test }\ndefault_backend b"),
            "on a port that takes TLS too",
        ),
        (haproxy(exempting), "exempts some connections"),
        (haproxy("default_backend c") + "server two c.test:443 init-addr none", "never looks this name up"),
        (
            format!("global\nsetenv A \"$NO_SUCH\"\n{}", haproxy("use_backend a if { req.ssl_sni \"$A\" }")),
            "`A` has no value",
        ),
        (
            haproxy("default_backend c")
                + "server two c.test:443 resolvers r\nresolvers r\nnameserver n \"$NO_SUCH:53\"",
            "`NO_SUCH` has no value",
        ),
    ];
    for (source, cause) in sources {
        assert_eq!(Imported::of("haproxy.cfg", source, &[]).output.exits(1).reports(cause).stdout, "");
    }
}

#[test]
fn haproxys_pattern_for_all_of_ipv6_takes_ipv4_too() {
    let rules = "tcp-request connection accept if { src 10.0.0.5 }\ntcp-request connection reject if { src ::/0 }\ndefault_backend a";

    Imported::whole("haproxy.cfg", haproxy(rules))
        .leads(&[("--client 10.0.0.5", A), ("--client 10.0.0.6", "")]);
}

#[test]
fn an_acl_of_defaults_is_not_the_frontends() {
    let rules = "acl ok src 10.0.0.5\ntcp-request connection reject unless ok\ndefault_backend a";
    let source = format!("defaults base\nacl ok src 10.0.0.0/8\n{}", haproxy(rules));

    Imported::whole("haproxy.cfg", source).leads(&[("--client 10.0.0.5", A), ("--client 10.0.0.6", "")]);
}

#[test]
fn a_listen_that_serves_as_a_backend_has_only_its_content_rules() {
    let inner = format!(
        "listen inner\ntcp-request connection expect-proxy layer4\ntcp-request connection reject\n\
         tcp-request content reject if {{ src 10.0.0.6 }}\nserver a {A}"
    );

    let imported = Imported::whole("haproxy.cfg", haproxy("default_backend inner") + &inner);

    imported.leads(&[("--client 10.0.0.5", A), ("--client 10.0.0.6", "")]);
    assert!(!imported.output.stdout.contains("acceptProxyProtocol"), "{}", imported.output);
}

#[test]
fn an_empty_list_matches_nothing_and_a_disabled_backend_refuses() {
    let folder = Folder::empty();
    let rules = "use_backend a if { dst_port -f empty.lst }\nuse_backend %[req.ssl_sni,lower,map(names.map)]\ndefault_backend b";
    folder.write("haproxy.cfg", haproxy(rules) + "disabled");
    folder.write("empty.lst", "");
    folder.write("names.map", "c.test c");

    Imported::within(folder, "haproxy.cfg", &[]).leads(&[("a.test", B), ("c.test", "")]);
}

#[test]
fn a_count_that_is_read_before_tracking_admits_one_more() {
    let [track, reject] = ["track-sc1 src", "reject if { src_conn_cur ge 10 }"]
        .map(|it| format!("tcp-request connection {it}\n"));
    let with = |rules: String| {
        haproxy(&format!("stick-table type ip size 1k store conn_cur\n{rules}default_backend a"))
    };

    Imported::whole("haproxy.cfg", with(format!("{track}{reject}")))
        .output
        .prints("maxConnectionsPerClient: 9\n");
    Imported::whole("haproxy.cfg", with(format!("{reject}{track}")))
        .output
        .prints("maxConnectionsPerClient: 10\n");
}

#[test]
fn a_later_use_server_stands_by_for_a_checked_one() {
    let rules = "use-server two if { req.ssl_sni -i a.test }\nuse-server three if { req.ssl_sni -i a.test b.test }\n\
                 server two 10.0.1.2:443 weight 0 check\nserver three 10.0.1.3:443 weight 0";

    Imported::whole("haproxy.cfg", haproxy("default_backend c") + rules).leads(&[
        ("a.test", "10.0.1.2:443 10.0.1.3:443"),
        ("b.test", "10.0.1.3:443"),
        ("c.test", "10.0.0.3:443"),
    ]);
}

#[test]
fn a_listener_that_a_pool_dials_is_not_folded_away() {
    let source = haproxy("use_backend one if { req.ssl_sni -i a.test }\ndefault_backend c")
        + "server inner 127.0.0.1:4500\nbackend one\nserver inner 127.0.0.1:4500\n\
           frontend inner\nbind 127.0.0.1:4500\ndefault_backend a";

    Imported::partial("haproxy.cfg", &source, "the gateway's own listener")
        .leads(&[("--ingress edge b.test", "")]);
}

#[test]
fn what_gets_no_connection_fails_nothing() {
    let global = "global\nchroot /jail\nglobal\ndefault-path config\nunix-bind mode 600\n";
    let servers = "server old 10.0.0.9:443 ssl disabled\nserver-template spare 5 0.0.0.0:443 disabled\nserver local /run/c.sock";
    let offers = format!(
        "map $ssl_preread_alpn_protocols $to {{ default {A}; h2,http/1.1 {A}; xmpp-client {B}; }}\n\
         server {{ listen 443; ssl_preread on; proxy_pass $to; }}"
    );

    Imported::whole("haproxy.cfg", format!("{global}{}{servers}", haproxy("default_backend c")))
        .leads(&[("a.test", "10.0.0.3:443 unix:/jail/run/c.sock")]);
    Imported::whole("nginx.conf", offers)
        .leads(&[("a.test --alpn h2,http/1.1", A), ("a.test --alpn xmpp-client", B)]);
}

#[test]
fn a_difference_that_its_author_may_not_expect_has_a_note() {
    let late_guard = haproxy("default_backend a")
        .replace("1 }\n", "1 }\ntcp-request content reject unless { src 10.0.0.0/8 }\n");
    let by_host = haproxy("use_backend a if { hdr(host) -i a.test }\ndefault_backend b")
        .replace("bind :443", "bind :80");
    let unbelieved = nginx("a.test 10.0.0.1:443;", "").replace("listen 443", "listen 443 proxy_protocol");
    let sources = [
        ("haproxy.cfg", late_guard, "an earlier rule accepts every hello"),
        (
            "haproxy.cfg",
            by_host.replace("req.ssl_hello_type 1", "req.proto_http"),
            "taken for one of plain HTTP",
        ),
        (
            "haproxy.cfg",
            haproxy("default_backend c") + "server two 10.0.0.4:443 backup",
            "never turns to a backup",
        ),
        ("nginx.conf", unbelieved, "whoever the peer is"),
        (
            "nginx.conf",
            nginx("a.test 10.0.0.1:443;", "proxy_next_upstream_tries 1;"),
            "always tries another server",
        ),
        ("sniproxy.conf", sniproxy(r"^a\.b\.test$ 10.0.0.1"), "takes a single backslash away"),
        ("sniproxy.conf", sniproxy(r"^a\.b\.test$ 10.0.0.1"), "such as `a-b.test`"),
    ];
    for (name, source, note) in sources {
        Imported::whole(name, source).output.reports(note);
    }
}

#[test]
fn many_notes_of_one_kind_hide_no_other() {
    let table: String = (0..9).map(|n| format!("^site{n}.test$ 10.0.0.1\n")).collect();

    Imported::whole("sniproxy.conf", sniproxy(&(table + ".* *")))
        .output
        .reports("open proxy")
        .reports("and 4 more findings");
}

#[test]
fn a_pasted_header_cant_cut_a_file_of_a_dump_short() {
    let dump = |pasted: &str| {
        let main = nginx("a.test 10.0.0.1:443;", "include guard.conf;");
        format!(
            "# configuration file /n/nginx.conf:\n{main}\n# configuration file /n/guard.conf:\n# configuration file {pasted}:\ndeny all;\n"
        )
    };

    Imported::of("dump.txt", dump("/old/guard.conf"), &["--partial"])
        .output
        .exits(1)
        .reports("nothing includes it");
    Imported::whole("dump.txt", dump("/n/nginx.conf")).leads(&[("a.test", "")]);
}

#[test]
fn nginxs_servers_of_one_address_have_the_guard_and_the_sets_of_the_first() {
    let with = |first: &str, second: &str| {
        format!(
            "ssl_preread on; server {{ listen 443; server_name a.test; set $to {A}; {first} proxy_pass $to; }}\n\
             server {{ listen 443; server_name b.test; set $to {B}; {second} proxy_pass $to; }}"
        )
    };
    let guard = "allow 10.0.0.5; deny all;";

    let imported = Imported::whole("nginx.conf", with(guard, ""));
    imported.leads(&[("b.test --client 10.0.0.5", A), ("b.test --client 10.0.0.6", "")]);
    imported.output.reports("so this one does nothing");
    Imported::partial("nginx.conf", &with("", guard), "passes these over")
        .leads(&[("a.test", A), ("b.test", "")]);
}

#[test]
fn what_nginx_judges_and_snigate_cant_fails() {
    let by_header = format!("geo $proxy_protocol_addr $to {{ default {A}; 10.0.0.6 ''; }}\n");
    let hop = "set_real_ip_from 10.0.0.0/8; server { listen 443; proxy_protocol on; proxy_pass 127.0.0.1:444; }\n\
               server { listen 127.0.0.1:444 proxy_protocol; proxy_pass $to; }";
    let dual = "server { listen [::]:443 ipv6only=off;";
    let by_offer = |key: &str| nginx(&format!("'{key}' {B};"), "").replace("server_name", "alpn_protocols");
    let sources = [
        (format!("{by_header}{hop}"), "that `set_real_ip_from` doesn't list"),
        (
            format!("{by_header}server {{ listen 443 proxy_protocol; proxy_protocol on; proxy_pass $to; }}"),
            "judges both",
        ),
        (format!("{dual} allow ::1; deny ::/0; proxy_pass {A}; }}"), "`ipv6only=off`"),
        (format!("map $remote_addr $to {{ 10.0.0.5 {A}; }} {dual} proxy_pass $to; }}"), "`ipv6only=off`"),
        (nginx(r"~^(\d)\.test$ 10.0.0.$1:443;", "resolver 192.0.2.53;"), "snigate can make an address only"),
        (by_offer("~h2,http/1.1|acme-tls/1"), "whole ALPN offer"),
        (by_offer(r"~\b(imap|mesh-v\d+)\b"), "whole ALPN offer"),
        (nginx(&format!("'~(?x)^a\\d+$ #é' {A};"), ""), "the flag `x`"),
    ];
    for (source, cause) in sources {
        assert_eq!(Imported::of("nginx.conf", source, &[]).output.exits(1).reports(cause).stdout, "");
    }
}

#[test]
fn each_alternative_of_a_pattern_for_alpn_is_carried() {
    let map = format!("default {A};\n'~(^|,)(imap|x-(ssh|rdp)|v[12])(,|$)' {B};");

    Imported::whole("nginx.conf", nginx(&map, "").replace("server_name", "alpn_protocols")).leads(&[
        ("a.test --alpn x-rdp", B),
        ("a.test --alpn h2,v2", B),
        ("a.test --alpn v3", A),
    ]);
}

#[test]
fn the_default_of_a_geo_is_the_network_of_all() {
    for entries in [format!("0.0.0.0/0 {A}; default '';"), format!("default {A}; delete 0.0.0.0/0;")] {
        let source =
            format!("geo $to {{ {entries} 10.0.0.5 {A}; }} server {{ listen 443; proxy_pass $to; }}");

        Imported::whole("nginx.conf", source).leads(&[("--client 10.0.0.5", A), ("--client 10.0.0.6", "")]);
    }
}

#[test]
fn the_later_of_return_and_proxy_pass_holds_and_a_volatile_map_is_read_again() {
    let source = format!(
        "map $key $to {{ volatile; a {A}; b {B}; }}\n\
         server {{ listen 443; return no; set $key a; set $first $to; set $key b; proxy_pass $to; proxy_timeout 1M; }}"
    );

    Imported::whole("nginx.conf", source).leads(&[("a.test", B)]);
}

#[test]
fn a_use_server_for_some_clients_guards_no_earlier_one() {
    let rules = "use-server two if { req.ssl_sni -i a.test }\nuse-server three if { src 10.0.0.5 }\n\
                 server two 10.0.1.2:443 weight 0 check\nserver three 10.0.1.3:443 weight 0 check";

    let source = haproxy("default_backend c").replace("server one 10.0.0.3:443", rules);

    Imported::whole("haproxy.cfg", source).leads(&[("a.test --client 10.0.0.6", "10.0.1.2:443")]);
}

#[test]
fn a_host_that_is_an_address_counts_as_none() {
    let plain = |table| sniproxy(table).replace("443", "80").replace("tls", "http");

    Imported::whole("sniproxy.conf", plain(".* 10.0.0.1"))
        .output
        .reports("also one whose Host is an IP address");
    let output = Imported::of("sniproxy.conf", plain(r"^192\\.0\\.2\\.1$ 10.0.0.1"), &[]).output;
    output.exits(1).reports("a Host that is an IP address");
}
