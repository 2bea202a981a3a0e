//! Written files for sniproxy.

use super::case::Case;
use super::proxy::Proxy;

fn sniproxy(file: &str) -> Case {
    Case::new(Proxy::Sniproxy, file)
}

#[test]
#[ignore = "needs sniproxy and a network namespace"]
fn patterns_are_unanchored_and_tried_in_order() {
    let file = r"
        listen <tls a> {
            proto tls
        }
        table {
            ^admin\\.example\\.com$ <to admin>
            (^|\\.)example\\.org$ <to-words org>
            example.com <to anywhere> proxy_protocol
            ^www\\.example\\.com$ <to never>
            shop\\.test$ unix:<unix shop>
        }
    ";
    sniproxy(file).imports_whole();
}

/// So `\.` is any character, and `\d` is the letter, in quotes too.
#[test]
#[ignore = "needs sniproxy and a network namespace"]
fn the_tokenizer_takes_a_backslash_away() {
    let file = r#"
        listener <tls a> {
            table hosts
        }
        table hosts {
            ^www\.example\.com$ <to any_character>
            "^api-\d+\\." <to letter>
            "^api-\\d{2}\\." <to digits>; .*\.example\.com$ <to wildcard> # a note
        }
    "#;
    sniproxy(file).imports_whole();
}

#[test]
#[ignore = "needs sniproxy and a network namespace"]
fn the_fallback_takes_all_the_rest() {
    let file = r"
        listen <tls a> {
            protocol tls
            fallback <to fallback> proxy
        }
        table {
            ^example\\.com$ <to web>
        }
    ";
    sniproxy(file).imports_whole();
}

#[test]
#[ignore = "needs sniproxy and a network namespace"]
fn without_a_fallback_a_client_needs_a_name() {
    let file = "
        listen <port a> {
            proto tls
        }
        table {
            ^$ <to never>
            .* <to named> proxy_protocol
        }
    ";
    sniproxy(file).imports_whole();
}

/// So `.*` takes hellos without a name and other protocols, and the fallback gets nobody.
#[test]
#[ignore = "needs sniproxy and a network namespace"]
fn with_a_fallback_the_table_is_asked_for_the_empty_name() {
    let file = r"
        listen <tls a> {
            proto tls
            fallback <to never>
        }
        table {
            ^example\\.com$ <to web>
            .* <to rest>
        }
    ";
    sniproxy(file).imports_whole();
}

#[test]
#[ignore = "needs sniproxy and a network namespace"]
fn listeners_share_a_table_and_lend_their_ports() {
    let file = r"
        table hosts {
            ^example\\.com$ <ip web>
            \\.shop\\.test$ <to fixed> proxy_protocol
        }
        listen <tls a> {
            proto tls
            table hosts
            fallback <ip fallback>
        }
        listen <http b> {
            proto http
            table hosts
            fallback <ip fallback>
        }
    ";
    sniproxy(file).imports_whole();
}

#[test]
#[ignore = "needs sniproxy and a network namespace"]
fn port_80_has_a_table_of_its_own() {
    let file = r"
        listen <tls a> {
            proto tls
            table secure
        }
        listen <http b> {
            proto http
            table plain
        }
        table secure {
            \\.example\\.com$ <to web> proxy_protocol
            ^example\\.org$ <to only_tls>
        }
        table plain {
            ^www\\.example\\.com$ <to plain_www>
            \\.example\\.com$ <to plain_web>
            ^shop\\.test$ <to only_plain>
        }
    ";
    sniproxy(file).imports_whole();
}

#[test]
#[ignore = "needs sniproxy and a network namespace"]
fn an_entry_that_a_brace_ends_is_lost() {
    let file = r"
        listen <tls a> {
            proto tls
        }
        table { ^example\\.com$ <to web>; ^example\\.org$ <to never> }
    ";
    sniproxy(file).opens_nothing();
}

#[test]
#[ignore = "needs sniproxy and a network namespace"]
fn the_clients_name_is_dialled() {
    let file = r"
        resolver {
            nameserver <resolver>
            mode ipv4_only
        }
        listen <tls a> {
            proto tls
        }
        listen <http b> {
            proto http
        }
        table {
            ^admin\\.example\\.com$ <to admin>
            ^example\\.org$ *:<resolved-port> proxy_protocol
            .* *:<resolved-port>
        }
    ";
    sniproxy(file).imports_whole();
}
