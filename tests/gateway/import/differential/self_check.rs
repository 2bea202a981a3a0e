//! The comparison itself, on manifests that are written out here: it passes right ones, and finds each mistake.

use super::case::Case;
use super::is_isolated;
use super::proxy::Proxy;
use super::verdict::Import;

const FILES: &str = r#"
events { worker_connections 1024; }
stream {
    resolver <resolver> ipv6=off;
    upstream web { server <to pool_1>; server <to pool_2>; }
    map $ssl_preread_server_name $target {
        hostnames;
        .shop.test $ssl_preread_server_name:<resolved-port>;
        example.com web;
        example.org unix:<unix socket>;
        www.example.com $ssl_preread_server_name:<resolved-port>;
        default <to rest>;
    }
    server { listen <tls a>; ssl_preread on; proxy_protocol on; deny 127.201.0.0/16; proxy_pass $target; }
}
=== right.yaml
apiVersion: lowops.manifests.v1
kind: PublicIngress
metadata: {name: a}
spec: {listen: ["<tls a>"], deny: 127.201.0.0/16, nonTls: {deploymentConfig: "all:*"}}
---
apiVersion: snigate.io/v1alpha1
kind: HostMap
metadata: {name: all}
spec:
  hosts:
    shop.test: &by-name {endpoints: "$sni:<resolved-port>", nameservers: <resolver>, proxyProtocol: v1}
    "*.shop.test": *by-name
    www.example.com: *by-name
    example.com: {endpoints: ["<to pool_1>", "<to pool_2>"], proxyProtocol: v1}
    example.org: {endpoints: "unix:<unix socket>", proxyProtocol: v1}
    "*": {endpoints: "<to rest>", proxyProtocol: v1}
"#;

#[test]
#[ignore = "needs nginx with its stream module, and a network namespace"]
fn a_wrong_import_is_noticed() {
    if !is_isolated() {
        return;
    }
    let play = Case::new(Proxy::Nginx, FILES).begin("manifests that are written out");
    let right = std::fs::read_to_string(play.stage.folder.path("right.yaml")).unwrap();
    assert_eq!(play.faults(&right, Import::Whole), [""; 0]);

    // The last of each says whether the mistake only refuses, as a partial import may.
    for (text, mistake, only_refuses) in [
        ("deny: 127.201.0.0/16", "deny: 127.201.1.0/24", false),
        ("deny: 127.201.0.0/16", "deny: 127.200.0.0/15", true),
        (r#", nonTls: {deploymentConfig: "all:*"}"#, "", true),
        ("    example.org:", "    www.example.org:", false),
        ("], proxyProtocol: v1", "], proxyProtocol: v2", false),
        ("], proxyProtocol: v1", "]", false),
        (r#"", ""#, r#""], x-lost: [""#, false),
    ] {
        let wrong = right.replace(text, mistake);
        assert!(!play.faults(&wrong, Import::Whole).is_empty(), "{mistake:?} for {text:?}");
        assert_eq!(play.faults(&wrong, Import::Partial).is_empty(), only_refuses, "{mistake:?} for {text:?}");
    }
}
