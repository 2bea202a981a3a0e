//! Files as people save them give the same table as clean ones, or a message that names the cause.

use serde_json::json;

use crate::harness::*;

const ROUTE: &str = "\
apiVersion: lowops.manifests.v1
kind: TlsRoute
metadata: {name: shop}
spec:
  rules:
    - matches:
        - sniHost: [shop.test]
          alpn: [h2]
      action:
        destinations:
          - {deploymentConfig: web, port: 9001, weight: 75}
          - {deploymentConfig: web, port: 9002, weight: 25}
    - matches:
        - sniHost: ['*.bücher.test']
      action:
        destinations:
          - {deploymentConfig: web}
";

const DEPLOYMENT: &str = "\
apiVersion: lowops.manifests.v1
kind: DeploymentConfig
metadata: {name: web}
spec:
  endpoints: ['127.0.0.1']
  ports: {9001: tls, 9002: canary}
";

const BOM: &str = "\u{feff}";

fn clean() -> String {
    format!("{ROUTE}---\n{DEPLOYMENT}")
}

#[track_caller]
fn edited(edits: &[(&str, &str)]) -> String {
    edits.iter().fold(clean(), |text, (from, to)| {
        assert!(text.contains(from), "{from:?} is not in the manifests");
        text.replace(from, to)
    })
}

/// What `explain` says about hellos that take each rule, and one that takes none.
#[track_caller]
fn table(folder: &Folder) -> Vec<serde_json::Value> {
    folder.snigate(&["check", "--strict"]).exits(0);
    let explain = |(host, alpn, code)| {
        let output = folder.snigate(&["explain", host, "--alpn", alpn, "--json"]);
        let mut answer = output.exits(code).json();
        answer["files"].take();
        answer
    };
    let hellos = [("shop.test", "h2", 0), ("www.xn--bcher-kva.test", "h2", 0), ("shop.test", "http/1.1", 1)];
    hellos.map(explain).into()
}

#[track_caller]
fn assert_loads_like_clean(folder: &Folder) {
    assert_eq!(table(folder), table(&Folder::with(clean())));
}

#[track_caller]
fn assert_reads_like_clean(content: impl AsRef<[u8]>) {
    assert_loads_like_clean(&Folder::with(content));
}

#[track_caller]
fn refused(content: impl AsRef<[u8]>) -> Output {
    let output = Folder::with(content).check();
    output.exits(1).reports("main.yaml");
    output
}

#[test]
fn a_bom_at_the_start_or_after_cat() {
    assert_reads_like_clean(format!("{BOM}{}", clean()));
    assert_reads_like_clean(format!("{BOM}---\n{ROUTE}{BOM}---\n{DEPLOYMENT}"));
    assert_reads_like_clean(format!("{BOM}{ROUTE}---\n{BOM}{DEPLOYMENT}"));
}

#[test]
fn utf_16_in_either_byte_order() {
    let text = format!("{BOM}{}", clean().replace('\n', "\r\n"));
    for encode in [u16::to_le_bytes, u16::to_be_bytes] {
        assert_reads_like_clean(text.encode_utf16().flat_map(encode).collect::<Vec<_>>());
    }
}

#[test]
fn utf_16_without_a_bom() {
    for encode in [u16::to_le_bytes, u16::to_be_bytes] {
        assert_reads_like_clean(clean().encode_utf16().flat_map(encode).collect::<Vec<_>>());
    }
}

#[test]
fn bytes_that_are_not_text_are_located() {
    // A replacement character that is really in the file is not the fault.
    refused(["# \u{fffd}\r\n# caf".as_bytes(), b"\xe9\n"].concat()).reports("main.yaml:2:6");
    let utf_16: Vec<u8> = format!("{BOM}#\n# a").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for ending in [&b"\x00\xd8a\x00"[..], b"a"] {
        refused([&utf_16, ending].concat()).reports("main.yaml:2:4").says("UTF-16");
    }
}

#[test]
fn full_width_letters_are_a_near_miss() {
    for (plain, wide) in [
        ("TlsRoute", "ＴｌｓＲｏｕｔｅ"),
        ("kind", "ｋｉｎｄ"),
        ("sniHost", "ｓｎｉＨｏｓｔ"),
        ("endpoints", "ｅｎｄｐｏｉｎｔｓ"),
    ] {
        refused(edited(&[(plain, wide)])).says(&format!("did you mean `{plain}`"));
    }
    let parent = edited(&[("name: shop", "name: shop, ｐｒｉｖａｔｅ－ｉｎｇｒｅｓｓ: office")]);
    refused(parent).says("did you mean `private-ingress`");
}

#[test]
fn crlf_and_no_final_newline() {
    assert_reads_like_clean(clean().replace('\n', "\r\n").trim_end());
}

#[test]
fn a_comment_that_ends_in_a_unicode_line_break_hides_nothing() {
    let deployment = format!("# web\n{DEPLOYMENT}").replace('\n', "\u{85}");
    assert_reads_like_clean(format!("{ROUTE}---\n{deployment}"));
}

#[test]
fn comments_and_empty_documents() {
    let route = ROUTE.replace('\n', " # a remark\n");
    assert_reads_like_clean(format!(
        "# a heading\n---\n---\n{route}...\n---\n# nothing\n---\n{DEPLOYMENT}---\n"
    ));
}

#[test]
fn anchors_and_merge_keys() {
    assert_reads_like_clean(edited(&[
        ("{deploymentConfig: web, port: 9001", "&first {deploymentConfig: &web web, port: 9001"),
        ("{deploymentConfig: web, port: 9002", "{<<: *first, port: 9002"),
        ("{deploymentConfig: web}", "{deploymentConfig: *web}"),
    ]));
}

#[test]
fn quoted_numbers() {
    assert_reads_like_clean(edited(&[("9001", "'9001'"), ("75", "\"75\"")]));
}

#[test]
fn one_string_where_a_list_is_expected() {
    assert_reads_like_clean(edited(&[("[", ""), ("]", "")]));
}

#[test]
fn json_indented_with_tabs() {
    let folder = Folder::empty();
    let route: serde_json::Value = serde_yaml::from_str(ROUTE).unwrap();
    let deployment = json!({
        "apiVersion": "lowops.manifests.v1",
        "kind": "DeploymentConfig",
        "metadata": {"name": "web"},
        "spec": {"endpoints": ["127.0.0.1"], "ports": {"9001": "tls", "9002": "canary"}},
    });
    let route = format!("{route:#}").replace("  ", "\t");
    folder.write("config/route.json", route.replace('ü', "\\u00fc"));
    folder.write("config/web.json", deployment.to_string());

    assert_loads_like_clean(&folder);
}

#[test]
fn folders_are_searched_through_symlinks_and_past_other_files() {
    let folder = Folder::empty();
    folder.write("config/teams/retail/route.yml", ROUTE);
    folder.write("elsewhere/web.yaml", DEPLOYMENT);
    folder.link("config/linked", "../elsewhere");
    folder.write("config/empty.yaml", "");
    for ignored in [".hidden.yaml", ".git/a.yaml", "notes.txt", "a.yaml.bak"] {
        folder.write(&format!("config/{ignored}"), "broken: [");
    }
    // The lock that Emacs leaves beside a file being edited.
    folder.link("config/.#route.yaml", "nobody@nowhere.1");

    assert_loads_like_clean(&folder);
}

#[test]
fn a_symlink_loop_is_not_followed_for_ever() {
    let folder = Folder::with(clean());
    folder.link("config/again", ".");

    assert_loads_like_clean(&folder);
}

#[test]
fn places_are_right_despite_a_bom_and_crlf() {
    let text = edited(&[("sniHost: [shop", "sniHosts: [shop"), ("\n", "\r\n")]);
    refused(format!("{BOM}{text}")).reports("main.yaml:7:11");
}

#[test]
fn places_are_right_after_an_escaped_emoji_in_json() {
    let start =
        r#"{"apiVersion": "lowops.manifests.v1", "kind": "TlsRoute", "metadata": {"name": "\ud83d\uDE00"},"#;
    refused(format!("{start}\n\"spec\": {{\"rulez\": []}}}}")).reports("main.yaml:2:10");
}

#[test]
fn rubys_symbol_keys_lose_no_manifest_silently() {
    let ingress = ":apiVersion: lowops.manifests.v1\n:kind: PrivateIngress\n:metadata:\n  :name: inner\n";
    refused(format!("{}---\n{ingress}", clean())).says("colon before the key");
    refused(edited(&[("  ports:", "  :ports:")])).says("colon before the key");
}

#[test]
fn an_unquoted_wildcard_or_ipv6_address_is_told_to_be_quoted() {
    let wildcard = refused(edited(&[("'*.bücher.test'", "*.books.test")]));
    wildcard.reports("main.yaml:14:").says("quote");
    let address = refused(edited(&[("['127.0.0.1']", "\n    - [::1]:9001")]));
    address.reports("main.yaml:24:").says("quote");
}

#[test]
fn indenting_with_a_tab_is_named() {
    let output = refused(edited(&[("  rules:", "\trules:")]));
    output.reports("main.yaml:5:").says("tab");
}

#[test]
fn another_encoding_is_named() {
    let latin_1: Vec<u8> = clean().chars().map(|letter| letter as u8).collect();
    refused(latin_1).says("UTF-8");
}

#[test]
fn a_duplicate_key_is_an_error() {
    let twice = refused(edited(&[("alpn: [h2]", "sniHost: [other.test]")]));
    twice.reports("main.yaml:8:11").says("sniHost");
}

#[test]
fn a_forgotten_separator_loses_no_manifest_silently() {
    refused(format!("{ROUTE}{DEPLOYMENT}")).says("---");
}
