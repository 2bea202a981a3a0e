//! A source past a limit is refused with that limit's name.

use super::{Imported, nginx};
use crate::harness::*;

#[track_caller]
fn assert_refused(imported: Imported, cause: &str) {
    assert_eq!(imported.output.exits(1).reports(cause).stdout, "");
}

#[test]
fn includes_in_a_cycle() {
    for (back, cause) in
        [("nginx.conf", "leads back to a file that includes it"), ("d/../d/a.conf", "leads back")]
    {
        let folder = Folder::empty();
        folder.write("nginx.conf", "stream { include d/*.conf; }");
        folder.write("d/a.conf", format!("include {back};"));

        assert_refused(Imported::within(folder, "nginx.conf", &["--partial"]), cause);
    }
}

#[test]
fn includes_that_multiply() {
    let folder = Folder::empty();
    folder.write("nginx.conf", "stream { include 0.conf; }");
    (0..20)
        .for_each(|at| folder.write(&format!("{at}.conf"), format!("include {}.conf;\n", at + 1).repeat(10)));
    folder.write("20.conf", "");

    assert_refused(Imported::within(folder, "nginx.conf", &[]), "the limit of 10,000 files");
}

#[test]
fn deep_nesting() {
    assert_refused(Imported::of("nginx.conf", "stream {".repeat(100_000), &[]), "the limit of 32");
    assert_refused(Imported::of("sniproxy.conf", "listener {\n".repeat(100_000), &[]), "the limit of 8");
}

#[test]
fn a_file_without_an_end() {
    assert_refused(Imported::within(Folder::empty(), "/dev/zero", &[]), "the limit of 64 MiB");
    let including = Imported::of("nginx.conf", nginx("include /dev/zero;", ""), &[]);
    assert_refused(including, "it is not a regular file");
}

#[test]
fn a_directive_without_an_end() {
    let words = "word ".repeat(20_000);
    for (name, cause) in
        [("nginx.conf", "10,000 words"), ("haproxy.cfg", "1,000 words"), ("sniproxy.conf", "100 words")]
    {
        assert_refused(Imported::of(name, &words, &[]), cause);
    }
}

#[test]
fn variables_in_a_circle() {
    let source = nginx("default $back;", "").replacen('\n', "map $to $back { default $to; }", 1);

    assert_refused(Imported::of("nginx.conf", source, &[]), "in a circle");
}

#[test]
fn listeners_in_a_circle() {
    let source =
        "server { listen 443; proxy_pass 127.0.0.1:444; } server { listen 444; proxy_pass 127.0.0.1:443; }";

    assert_refused(Imported::of("nginx.conf", source, &[]), "in a circle");
}
