//! Written files for nginx.

use super::case::Case;
use super::proxy::Proxy;

/// `file` is the inside of `stream`, and then any other files.
fn stream(file: &str) -> Case {
    let (inside, others) = file.split_at(file.find("=== ").unwrap_or(file.len()));
    Case::new(Proxy::Nginx, &format!("events {{ worker_connections 1024; }}\nstream {{{inside}}}\n{others}"))
}

#[test]
#[ignore = "needs nginx with its stream module, and a network namespace"]
fn exact_names_and_a_default() {
    let file = r#"
        upstream web { server <to web>; }
        map $ssl_preread_server_name $target {
            WWW.example.com web;
            example.com web;
            "shop.test" <to shop>;
            example.org unix:<unix socket>;
            admin.example.com "";
            a.example.com 127.0.0.1:1;
            b.example.com 127.0.0.1:9;
            default <to rest>;
        }
        preread_timeout 200ms;
        server { listen <tls a>; ssl_preread on; proxy_pass $target; }
    "#;
    stream(file).mixed_case(true).silence(true).imports_whole();
}

/// A wildcard is plain text in a map without `hostnames`.
#[test]
#[ignore = "needs nginx with its stream module, and a network namespace"]
fn without_a_default_the_rest_is_refused() {
    let file = "
        map $ssl_preread_server_name $target {
            example.com <to web>;
            *.example.com <to never>;
        }
        server { listen <port a>; ssl_preread on; proxy_pass $target; }
    ";
    stream(file).imports_whole();
}

/// An exact name comes first, then the longest leading wildcard, the longest trailing one, and the first pattern.
#[test]
#[ignore = "needs nginx with its stream module, and a network namespace"]
fn wildcards_rank_by_kind_and_length() {
    let file = "
        map $ssl_preread_server_name $target {
            hostnames;
            ~*example <to pattern>;
            www.* <to www>;
            www.example.* <to www_example>;
            example.* <to example>;
            .example.com <to dot>;
            *.b.example.com <to longer>;
            admin.example.com <to exact>;
        }
        server { listen <tls a>; ssl_preread on; proxy_pass $target; }
    ";
    stream(file).mixed_case(true).imports_whole();
}

#[test]
#[ignore = "needs nginx with its stream module, and a network namespace"]
fn patterns_are_unanchored_and_tried_in_order() {
    let file = r#"
        map $ssl_preread_server_name $target {
            "~^api-\d{1,3}\.example\.org$" <to numbered>;
            ~(^|\.)b\.example\.com$ <to b>;
            ~*^WWW.example.com$ <to loose_dots>;
            ~example\.com$ <to suffix>;
            ~example.com <to anywhere>;
            ~^a\.example\.com$ <to never>;
            ~^shop <to prefix>;
            admin.example.com <to exact>;
        }
        server { listen <tls a>; ssl_preread on; proxy_pass $target; }
    "#;
    stream(file).imports_whole();
}

#[test]
#[ignore = "needs nginx with its stream module, and a network namespace"]
fn no_pattern_matches_an_empty_name() {
    let file = "
        map $ssl_preread_server_name $target {
            ~^$ <to never>;
            ~.* <to named>;
            default <to nameless>;
        }
        server { listen <tls a>; ssl_preread on; proxy_pass $target; }
    ";
    stream(file).imports_whole();
}

#[test]
#[ignore = "needs nginx with its stream module, and a network namespace"]
fn the_empty_key_also_takes_other_protocols() {
    let file = r#"
        map $ssl_preread_server_name $target {
            "" <to nameless>;
            default <to named>;
        }
        server { listen <tls a>; ssl_preread on; proxy_pass $target; }
    "#;
    stream(file).imports_whole();
}

#[test]
#[ignore = "needs nginx with its stream module, and a network namespace"]
fn included_lists_are_read_in_order() {
    let file = r"
        map $ssl_preread_server_name $target {
            hostnames;
            include lists/*.map;
            include <dir>/none/*.map;
        }
        include <dir>/server.conf;
        === lists/20.map
        ~shop <to second>;
        .example.org <to org>;
        === lists/10.map
        ~^www\. <to first>;
        === lists/30.map.off
        default <to never>;
        === server.conf
        server { listen <tls a>; ssl_preread on; proxy_pass $target; }
    ";
    stream(file).imports_whole();
}

#[test]
#[ignore = "needs nginx with its stream module, and a network namespace"]
fn maps_are_chained() {
    let file = r#"
        map $group $target { web <to web>; shop <to shop>; default $by_protocol; }
        map $ssl_preread_server_name $group { hostnames; .example.com web; example.org web; .shop.test shop; }
        map $ssl_preread_protocol $by_protocol { "" <to ssh>; default <to rest>; }
        server { listen <tls a>; ssl_preread on; proxy_pass $target; }
    "#;
    stream(file).imports_whole();
}

#[test]
#[ignore = "needs nginx with its stream module, and a network namespace"]
fn alpn_is_matched_as_a_list_with_commas() {
    let file = r"
        map $ssl_preread_alpn_protocols $by_offer {
            ~\bacme-tls/1\b <to acme>;
            ~\bh2\b <to h2>;
            default <to web>;
        }
        map $ssl_preread_server_name $target { hostnames; .example.com $by_offer; default <to rest>; }
        server { listen <tls a>; ssl_preread on; proxy_pass $target; }
    ";
    stream(file).imports_whole();
}

#[test]
#[ignore = "needs nginx with its stream module, and a network namespace"]
fn geo_takes_the_longest_prefix() {
    let file = r#"
        geo $office { 127.200.0.0/16 1; 127.200.1.6 1; 127.200.1.0/24 0; default 0; }
        map $remote_addr $shop { 127.201.0.9 <to staging>; default <to shop>; }
        map "$ssl_preread_server_name:$office" $target {
            admin.example.com:1 <to admin>;
            admin.example.com:0 "";
            ~^shop\.test: $shop;
            default <to rest>;
        }
        server { listen <tls a>; ssl_preread on; proxy_pass $target; }
    "#;
    stream(file).imports_whole();
}

#[test]
#[ignore = "needs nginx with its stream module, and a network namespace"]
fn one_server_tells_its_ports_apart() {
    let file = "
        map $server_port $target { <port a> $by_name; <port b> <to second>; }
        map $ssl_preread_server_name $by_name { example.com <to web>; }
        server { listen <tls a>; listen <tls b>; ssl_preread on; proxy_pass $target; }
    ";
    stream(file).imports_whole();
}

/// A server with a list of its own inherits nothing of the list of `stream`. A client that no line matches is let in.
#[test]
#[ignore = "needs nginx with its stream module, and a network namespace"]
fn the_first_of_allow_and_deny_wins() {
    let file = "
        allow 127.200.1.5;
        deny 127.200.1.0/24;
        allow 127.200.0.0/16;
        deny all;
        map $ssl_preread_server_name $target { example.com <to web>; }
        server { listen <tls a>; ssl_preread on; proxy_pass $target; }
        server { listen <tcp b>; deny 127.200.2.0/24; proxy_pass <to own>; }
        server { listen <tcp c>; allow 127.201.0.0/16; proxy_pass <to open>; }
        server { listen <tcp d>; deny all; allow 127.201.0.0/16; proxy_pass <to never>; }
    ";
    stream(file).imports_whole();
}

#[test]
#[ignore = "needs nginx with its stream module, and a network namespace"]
fn upstreams_share_by_weight() {
    let file = "
        upstream shared {
            server <to pool_1> weight=300;
            server <to pool_2> weight=120;
            server <to never1> down;
            server <to never2> backup;
        }
        upstream dead { server 127.0.0.1:9; server <to standby> backup; }
        upstream spare { server 127.0.0.1:1; server <to poolspare_1> backup; server <to poolspare_2> backup; }
        upstream off { server <to never3> down; }
        map $ssl_preread_server_name $target {
            example.com shared;
            example.org dead;
            shop.test spare;
            www.shop.test off;
        }
        server { listen <tls a>; ssl_preread on; proxy_pass $target; }
    ";
    stream(file).imports_whole();
}

#[test]
#[ignore = "needs nginx with its stream module, and a network namespace"]
fn upstreams_are_named_after_the_sni() {
    let file = "
        upstream www.example.com { server <to web>; }
        upstream shop.test { server <to shop>; }
        server { listen <tls a>; ssl_preread on; proxy_pass $ssl_preread_server_name; }
    ";
    stream(file).mixed_case(true).imports_whole();
}

/// Without `ssl_preread` the name is always empty.
#[test]
#[ignore = "needs nginx with its stream module, and a network namespace"]
fn plain_servers_read_nothing() {
    let file = "
        proxy_protocol on;
        map $ssl_preread_server_name $target { www.example.com <to never>; default <to unread>; }
        server { listen <tcp a>; proxy_pass <to with_header>; }
        server { listen <tcp b>; proxy_protocol off; proxy_pass unix:<unix socket>; }
        server { listen <tcp c>; set $fixed <to set>; proxy_pass $fixed; }
        server { listen <tcp d>; proxy_pass $target; }
    ";
    stream(file).imports_whole();
}

#[test]
#[ignore = "needs nginx with its stream module, and a network namespace"]
fn set_runs_before_the_hello_is_read() {
    let file = "
        map $ssl_preread_server_name $target { www.example.com <to never>; default <to unread>; }
        server { listen <tls a>; ssl_preread on; set $early $target; proxy_pass $early; }
    ";
    stream(file).opens_nothing();
}

#[test]
#[ignore = "needs nginx with its stream module, and a network namespace"]
fn a_balancer_names_the_client() {
    let file = "
        map $ssl_preread_server_name $target { example.com <to web>; default <to rest>; }
        server {
            listen <proxied a> proxy_protocol;
            set_real_ip_from 127.210.0.0/24;
            allow 127.200.0.0/16;
            deny all;
            ssl_preread on;
            proxy_protocol on;
            proxy_pass $target;
        }
    ";
    stream(file).imports_whole();
}

#[test]
#[ignore = "needs nginx with its stream module, and a network namespace"]
fn a_second_server_adds_a_header() {
    let file = "
        upstream adding { server <inner add>; }
        map $ssl_preread_server_name $target { example.com adding; default <to bare>; }
        server { listen <tls a>; ssl_preread on; proxy_pass $target; }
        server { listen <inner add>; proxy_protocol on; proxy_pass <to with_header>; }
    ";
    stream(file).imports_whole();
}

#[test]
#[ignore = "needs nginx with its stream module, and a network namespace"]
fn second_servers_strip_a_header_and_guard_a_name() {
    let file = "
        map $ssl_preread_server_name $target {
            example.com <inner strip>;
            admin.example.com <inner guard>;
            default <to with_header>;
        }
        server { listen <tls a>; ssl_preread on; proxy_protocol on; proxy_pass $target; }
        server { listen <inner strip> proxy_protocol; proxy_pass <to bare>; }
        server {
            listen <inner guard> proxy_protocol;
            set_real_ip_from 127.0.0.1;
            allow 127.200.1.0/24;
            deny all;
            proxy_pass <to admin>;
        }
    ";
    stream(file).imports_whole();
}

#[test]
#[ignore = "needs nginx with its stream module, and a network namespace"]
fn a_second_server_without_real_ip_judges_the_first() {
    let file = "
        map $ssl_preread_server_name $target { admin.example.com <inner guard>; default <to rest>; }
        server { listen <tls a>; ssl_preread on; proxy_protocol on; proxy_pass $target; }
        server { listen <inner guard> proxy_protocol; allow 127.200.1.0/24; deny all; proxy_pass <to never>; }
    ";
    stream(file).opens_nothing();
}

#[test]
#[ignore = "needs nginx with its stream module, and a network namespace"]
fn a_side_door_is_not_widened() {
    let file = r#"
        geo $admin { 127.200.1.0/24 <to web>; default ""; }
        map $ssl_preread_server_name $target {
            hostnames;
            admin.example.com $admin;
            .example.com <to web>;
            default <to rest>;
        }
        server { listen <tls a>; ssl_preread on; proxy_pass $target; }
    "#;
    stream(file).opens_nothing();
}

#[test]
#[ignore = "needs nginx with its stream module, and a network namespace"]
fn the_clients_name_is_dialled() {
    let file = "
        resolver <resolver> ipv6=off;
        map $ssl_preread_server_name $target {
            hostnames;
            admin.example.com <to admin>;
            .example.com $ssl_preread_server_name:<resolved-port>;
            example.org $ssl_preread_server_name:<resolved-port>;
        }
        server { listen <tls a>; ssl_preread on; proxy_pass $target; }
        server { listen <tls b>; ssl_preread on; proxy_pass $ssl_preread_server_name:<resolved-port>; }
    ";
    stream(file).imports_whole();
}
