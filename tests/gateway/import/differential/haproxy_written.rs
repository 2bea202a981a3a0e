//! Written files for HAProxy.

use super::case::Case;
use super::proxy::Proxy;

const DEFAULTS: &str = "defaults\n  mode tcp\n  timeout connect 5s\n  timeout client 1m\n  timeout server 1m";

/// Puts `defaults` before the file. A line `backends TAG…` stands for a backend of each name, whose one server has that tag.
fn sections(file: &str) -> Case {
    let line = |line: &str| match line.trim().strip_prefix("backends ") {
        Some(tags) => tags.split(' ').map(|tag| format!("backend {tag}\n  server s <to {tag}>\n")).collect(),
        None => format!("{}\n", line.trim_start()),
    };
    Case::new(Proxy::Haproxy, &format!("{DEFAULTS}{}", file.lines().map(line).collect::<String>()))
}

#[test]
#[ignore = "needs haproxy and a network namespace"]
fn the_first_rule_wins() {
    let file = "
        frontend tls
            bind <tls a>
            default_backend rest
            tcp-request inspect-delay 5s
            tcp-request content accept if { req.ssl_hello_type 1 }
            use_backend admin if { req.ssl_sni -i ADMIN.example.com }
            use_backend wildcard if { req_ssl_sni -i -m end .example.com }
            use_backend never if { req.ssl_sni -i www.example.com }
            use_backend shop if { req.ssl_sni,lower shop.test example.org }
        backends admin wildcard never shop rest
    ";
    sections(file).mixed_case(true).imports_whole();
}

/// `-m dom` takes whole labels anywhere in the name, and not only at its end.
#[test]
#[ignore = "needs haproxy and a network namespace"]
fn each_way_to_match_a_name() {
    let file = r"
        frontend tls
            bind :<port a>
            tcp-request inspect-delay 5s
            tcp-request content accept if { req.ssl_hello_type 1 }
            use_backend reg if { req.ssl_sni -m reg ^api-\d+\. }
            use_backend beg if { req.ssl_sni -m beg www. admin }
            use_backend dom if { req.ssl_sni -m dom example.com }
            use_backend end if { req.ssl_sni -m end shop.test example.com }
            use_backend sub if { req.ssl_sni -m sub ple.or }
            use_backend str if { req.ssl_sni -m str example }
            use_backend found if { req.ssl_sni -m found }
        backends reg beg dom end sub str found
    ";
    sections(file).imports_whole();
}

#[test]
#[ignore = "needs haproxy and a network namespace"]
fn conditions_are_combined() {
    let file = "
        frontend tls
            bind <tls a>
            tcp-request inspect-delay 5s
            tcp-request content accept if { req.ssl_hello_type 1 }
            acl shop req.ssl_sni -i shop.test
            acl shop req.ssl_sni -i -m end .shop.test
            acl com req.ssl_sni -i -m end .example.com
            acl admin req.ssl_sni -i admin.example.com
            use_backend shop if shop || { req.ssl_sni -i example.org } or { req.ssl_sni -i example }
            use_backend com if com !admin
            use_backend other unless admin || !{ req.ssl_hello_type 1 }
        backends shop com other
    ";
    sections(file).mixed_case(true).imports_whole();
}

#[test]
#[ignore = "needs haproxy and a network namespace"]
fn alpn_holds_for_any_offered_id() {
    let file = "
        frontend tls
            bind <tls a>
            tcp-request inspect-delay 5s
            tcp-request content accept if { req.ssl_hello_type 1 }
            use_backend acme if { req.ssl_alpn acme-tls/1 }
            use_backend h2 if { req.ssl_sni -m end .example.com } { req.ssl_alpn h2 }
            default_backend rest
        backends acme h2 rest
    ";
    sections(file).imports_whole();
}

#[test]
#[ignore = "needs haproxy and a network namespace"]
fn clients_and_ports_choose_backends() {
    let file = "
        frontend tls
            bind <tls a>,<tls b>
            tcp-request inspect-delay 5s
            tcp-request content accept if { req.ssl_hello_type 1 }
            acl office src -f <dir>/office.lst
            use_backend second if { dst_port <port b> } { req.ssl_sni shop.test }
            use_backend admin if { req.ssl_sni admin.example.com } office
            use_backend empty if { req.ssl_sni admin.example.com }
            use_backend listed if { req.ssl_sni -f <dir>/names.lst }
        backend empty
        backends second admin listed
        === office.lst
        127.200.1.0/24
        # one more
        127.201.0.9
        === names.lst
        shop.test

        example.org
    ";
    sections(file).imports_whole();
}

/// A backend's name that is empty or unknown leads to `default_backend`, and never to the next rule.
#[test]
#[ignore = "needs haproxy and a network namespace"]
fn a_map_that_misses_ends_the_rules() {
    let file = "
        frontend tls
            bind <tls a>
            tcp-request inspect-delay 5s
            tcp-request content accept if { req.ssl_hello_type 1 }
            use_backend %[req.ssl_sni,lower,map(<dir>/names.map)]
            use_backend never if { req.ssl_sni -i shop.test example.org }
            default_backend rest
        backends web never rest
        === names.map
        # name backend
        www.example.com web
        example.org unknown
    ";
    sections(file).mixed_case(true).imports_whole();
}

/// `map_beg` takes the longest key, and `map_end` the first.
#[test]
#[ignore = "needs haproxy and a network namespace"]
fn maps_by_prefix_and_by_suffix() {
    let file = "
        frontend by_prefix
            bind <tls a>
            tcp-request inspect-delay 5s
            tcp-request content accept if { req.ssl_hello_type 1 }
            use_backend %[req.ssl_sni,map_beg(<dir>/prefixes.map)]
        frontend by_suffix
            bind <tls b>
            tcp-request inspect-delay 5s
            tcp-request content accept if { req.ssl_hello_type 1 }
            use_backend %[req.ssl_sni,map_end(<dir>/suffixes.map,fallback)]
        backends short long suffix never fallback
        === prefixes.map
        www. short
        www.example. long
        === suffixes.map
        .example.com suffix
        .b.example.com never
    ";
    sections(file).imports_whole();
}

#[test]
#[ignore = "needs haproxy and a network namespace"]
fn a_variable_holds_the_name() {
    let file = r"
        frontend tls
            bind <tls a>
            tcp-request inspect-delay 5s
            tcp-request content set-var(sess.name) req.ssl_sni,lower if { req.ssl_hello_type 1 }
            tcp-request content set-var(sess.to) var(sess.name),map_reg(<dir>/patterns.map)
            use_backend shop if { var(sess.name) -m str shop.test }
            use_backend %[var(sess.to)] if { var(sess.to) -m found }
            use_backend rest if { req.ssl_hello_type 1 }
        backends shop web api rest
        === patterns.map
        ^(www\.)?example\.com$ web
        ^api api
    ";
    sections(file).mixed_case(true).imports_whole();
}

/// A silent client waits out the delay, and then no test of its bytes holds.
#[test]
#[ignore = "needs haproxy and a network namespace"]
fn protocols_share_a_port() {
    let file = "
        frontend tls
            bind <tls a>
            tcp-request inspect-delay 200ms
            acl ssh payload(0,7) -m bin 5353482d322e30
            tcp-request content accept if { req.ssl_hello_type 1 } || ssh || HTTP
            use_backend ssh if ssh
            use_backend http if HTTP
            use_backend web if { req.ssl_hello_type 1 }
            use_backend silent if { req.len eq 0 }
            default_backend other
        backends ssh http web silent other
    ";
    sections(file).silence(true).imports_whole();
}

#[test]
#[ignore = "needs haproxy and a network namespace"]
fn an_accept_alone_refuses_nobody() {
    let file = "
        frontend open
            bind <tls a>
            tcp-request inspect-delay 200ms
            tcp-request content accept if { req.ssl_hello_type 1 }
            default_backend open
        frontend tls_only
            bind <tls b>
            tcp-request inspect-delay 200ms
            tcp-request content accept if { req.ssl_hello_type 1 }
            tcp-request content reject if WAIT_END
            default_backend tls_only
        backends open tls_only
    ";
    sections(file).silence(true).imports_whole();
}

/// An `accept` ends the rules of its own phase only.
#[test]
#[ignore = "needs haproxy and a network namespace"]
fn each_phase_has_its_own_rules() {
    let file = "
        frontend tls
            bind <tls a>
            tcp-request connection accept if { src 127.200.0.0/15 }
            tcp-request connection reject
            tcp-request session reject if { src 127.201.0.0/16 }
            tcp-request inspect-delay 5s
            tcp-request content reject if { req.ssl_sni -m end .example.org }
            tcp-request content reject if { req.ssl_sni shop.test } !{ src 127.200.2.0/24 }
            tcp-request content accept if { req.ssl_hello_type 1 }
            tcp-request content reject if { req.ssl_sni example.com }
            use_backend admin if { req.ssl_sni admin.example.com }
            use_backend shop if { req.ssl_sni shop.test }
            use_backend closed if { req.ssl_sni a.example.com }
            default_backend rest
        backend admin
            tcp-request content accept if { src 127.200.1.5 }
            tcp-request content reject if { src 127.200.1.0/24 }
            server s <to admin>
        backend closed
            tcp-request content reject
            server s <to never>
        backends shop rest
    ";
    sections(file).imports_whole();
}

/// Only the first `backup` is used, unless `allbackups` says otherwise.
#[test]
#[ignore = "needs haproxy and a network namespace"]
fn servers_share_by_weight() {
    let file = "
        frontend tls
            bind <tls a>
            tcp-request inspect-delay 5s
            tcp-request content accept if { req.ssl_hello_type 1 }
            use_backend shared if { req.ssl_sni example.com }
            use_backend first_backup if { req.ssl_sni example.org }
            use_backend all_backups if { req.ssl_sni shop.test }
            use_backend drained if { req.ssl_sni www.shop.test }
        backend shared
            balance roundrobin
            default-server weight 250 send-proxy-v2
            server a <to pool_1>
            server b <to pool_2> weight 100
            server c <to never1> weight 0
            server d <to never2> disabled
            server e <to never3> backup
        backend first_backup
            server a <to never4> disabled
            server b <to poolfirst_1> backup
            server c <to never5> backup
        backend all_backups
            option allbackups
            server a <to never6> disabled
            server b <to poolall_1> backup
            server c <to poolall_2> backup
        backend drained
            server a <to never7> weight 0
    ";
    sections(file).imports_whole();
}

#[test]
#[ignore = "needs haproxy and a network namespace"]
fn use_server_passes_over_a_disabled_server() {
    let file = "
        listen tls
            bind <tls a>
            tcp-request inspect-delay 5s
            tcp-request content accept if { req.ssl_hello_type 1 }
            use-server off if { req.ssl_sni -i www.example.com }
            use-server web if { req.ssl_sni -i -m end .example.com }
            use-server shop if { req.ssl_sni -i shop.test }
            server off <to never> disabled
            server web <to web> weight 0 send-proxy
            server shop <unix shop> weight 0
            server rest <to rest>
    ";
    sections(file).mixed_case(true).imports_whole();
}

/// A new `defaults` starts from nothing. A section takes the last one before it, unless it names another.
#[test]
#[ignore = "needs haproxy and a network namespace"]
fn defaults_are_inherited() {
    let file = "
        defaults with_header
            timeout connect 5s
            timeout client 1m
            timeout server 1m
            default-server send-proxy-v2
        listen a
            bind <tcp a>
            server s <to inherited>
        listen b
            bind <tcp b>
            server s <to undone> no-send-proxy-v2
        defaults
            timeout connect 5s
            timeout client 1m
            timeout server 1m
            default_backend rest
        frontend c
            bind <tcp c>
        listen d from with_header
            bind <tcp d>
            server s <to named>
        backends rest
    ";
    sections(file).imports_whole();
}

#[test]
#[ignore = "needs haproxy and a network namespace"]
fn a_server_without_a_port_gets_the_listeners() {
    let file = "
        frontend tls
            bind <tls a>
            bind <tls b>
            tcp-request inspect-delay 5s
            tcp-request content accept if { req.ssl_hello_type 1 }
            use_backend web if { req.ssl_sni example.com }
        backend web
            server s <ip web>
    ";
    sections(file).imports_whole();
}

#[test]
#[ignore = "needs haproxy and a network namespace"]
fn a_balancer_names_the_client() {
    let file = "
        frontend tls
            bind <proxied a> accept-proxy
            tcp-request session reject unless { src 127.200.0.0/16 }
            tcp-request inspect-delay 5s
            tcp-request content accept if { req.ssl_hello_type 1 }
            use_backend web if { req.ssl_sni example.com }
            default_backend bare
        backend web
            server s <to web> send-proxy
        backends bare
    ";
    sections(file).imports_whole();
}

#[test]
#[ignore = "needs haproxy and a network namespace"]
fn connection_rules_judge_the_balancer() {
    let file = "
        listen tls
            bind <proxied a> accept-proxy
            tcp-request connection reject unless { src 127.210.0.1 }
            tcp-request session reject if { src 127.201.0.0/16 }
            server s <to web> send-proxy-v2
    ";
    sections(file).opens_nothing();
}

#[test]
#[ignore = "needs haproxy and a network namespace"]
fn second_frontends_are_folded_in() {
    let file = "
        frontend tls
            bind <tls a>
            tcp-request inspect-delay 5s
            tcp-request content accept if { req.ssl_hello_type 1 }
            use_backend to_guard if { req.ssl_sni admin.example.com }
            default_backend to_sites
        backend to_guard
            server s abns@guard send-proxy-v2
        backend to_sites
            server s <inner sites> send-proxy
        listen guard
            bind abns@guard accept-proxy
            tcp-request session reject unless { src 127.200.1.0/24 }
            server s <to admin> send-proxy
        frontend sites
            bind <inner sites> accept-proxy
            tcp-request inspect-delay 5s
            tcp-request content accept if { req.ssl_hello_type 1 }
            use_backend web if { req.ssl_sni -m end .example.com }
            default_backend rest
        backends web rest
    ";
    sections(file).imports_whole();
}

#[test]
#[ignore = "needs haproxy and a network namespace"]
fn port_80_redirects_all_but_acme() {
    let file = "
        frontend tls
            bind <tls a>
            tcp-request inspect-delay 5s
            tcp-request content accept if { req.ssl_hello_type 1 }
            use_backend web if { req.ssl_sni -m end .example.com }
            default_backend rest
        frontend plain
            mode http
            bind <http b>
            acl acme path_beg /.well-known/acme-challenge/
            http-request redirect scheme https code 301 unless acme
            use_backend acme if acme
        backend acme
            mode http
            server s <to acme>
        backends web rest
    ";
    sections(file).imports_whole();
}

#[test]
#[ignore = "needs haproxy and a network namespace"]
fn port_80_passes_by_host() {
    let file = "
        frontend tls
            bind <tls a>
            tcp-request inspect-delay 5s
            tcp-request content accept if { req.ssl_hello_type 1 }
            use_backend web if { req.ssl_sni -i -m end .example.com }
            use_backend shop if { req.ssl_sni -i shop.test }
        frontend plain
            mode http
            bind <http b>
            use_backend plain_web if { hdr_end(host) -i .example.com }
            use_backend plain_shop if { hdr(host) -i shop.test }
        backend plain_web
            mode http
            server s <to plain_web>
        backend plain_shop
            mode http
            server s <to plain_shop> send-proxy
        backend web
            server s <to web> send-proxy-v2
        backends shop
    ";
    sections(file).mixed_case(true).imports_whole();
}

#[test]
#[ignore = "needs haproxy and a network namespace"]
fn a_redirect_comes_before_any_use_backend() {
    let file = "
        frontend tls
            bind <tls a>
            tcp-request inspect-delay 5s
            tcp-request content accept if { req.ssl_hello_type 1 }
            use_backend web if { req.ssl_sni -m end .example.com }
        frontend plain
            mode http
            bind <http b>
            use_backend acme if { path_beg /.well-known/acme-challenge/ }
            redirect scheme https
        backend acme
            mode http
            server s <to never>
        backends web
    ";
    sections(file).imports_whole();
}

#[test]
#[ignore = "needs haproxy and a network namespace"]
fn a_side_door_is_not_widened() {
    let file = "
        frontend tls
            bind <tls a>
            tcp-request inspect-delay 5s
            tcp-request content reject if { req.ssl_sni admin.example.com } !{ src 127.200.1.0/24 }
            tcp-request content accept if { req.ssl_hello_type 1 }
            use_backend web if { req.ssl_sni -m end .example.com }
            default_backend rest
        backends web rest
    ";
    sections(file).opens_nothing();
}

#[test]
#[ignore = "needs haproxy and a network namespace"]
fn the_clients_name_is_dialled() {
    let file = "
        resolvers dns
            nameserver mock <resolver>:53
        frontend tls
            bind <tls a>
            tcp-request inspect-delay 5s
            tcp-request content reject unless { req.ssl_sni -m end .example.com example.org shop.test }
            tcp-request content do-resolve(sess.ip,dns,ipv4) req.ssl_sni
            tcp-request content reject unless { var(sess.ip) -m found }
            default_backend by_name
        backend by_name
            tcp-request content set-dst var(sess.ip)
            server s 0.0.0.0:<resolved-port>
    ";
    sections(file).imports_whole();
}
