//! Files as people save them, and the files that they name.

use super::{Imported, haproxy, nginx, samples};
use crate::harness::*;

const ONE_NAME: [(&str, &str); 1] = [("a.test", "10.0.0.1:443")];

#[test]
fn each_way_to_save_a_file_gives_the_same_result() {
    for (name, clean) in samples() {
        let utf16 = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let latin1 = [b"# B\xfcro".as_slice(), clean.as_bytes()].concat();
        let texts = [
            clean.replace('\n', "\r\n"),
            clean.replace('\n', " \t\n"),
            clean.replace("    ", "\t"),
            format!("\u{feff}{clean}"),
            clean.trim_end().to_owned(),
        ];
        let expected = Imported::whole(name, &clean).output;

        for saved in texts.map(String::into_bytes).into_iter().chain([utf16, latin1]) {
            let output = Imported::of(name, saved, &[]).output;
            assert_eq!((&output.stdout, &output.stderr), (&expected.stdout, &expected.stderr));
        }
    }
}

#[test]
fn a_mistake_in_the_grammar_names_its_line() {
    let mistakes = [
        ("nginx.conf", "stream {\nserver {\nlisten 443;\n}\n", "nginx.conf:1", "never closed"),
        ("nginx.conf", "stream {\nserver {\nlisten 443\n}\n}", "nginx.conf:3", "add a `;`"),
        ("nginx.conf", "stream {\n\u{a0}deny all;\n}", "nginx.conf:2", "U+00A0"),
        ("haproxy.cfg", "frontend a\nacl b src \\\n10.0.0.1", "haproxy.cfg:2", "no continued lines"),
        ("haproxy.cfg", "bind :443\nbackend a", "haproxy.cfg:1", "before any section"),
        ("haproxy.cfg", "frontend a\n.if defined(X)\nbind :443\n.endif", "haproxy.cfg:2", "`.if`"),
        ("sniproxy.conf", "table {\n\"a.test 10.0.0.1\n}", "sniproxy.conf:2", "quote is never closed"),
    ];
    for (name, source, place, cause) in mistakes {
        let output = Imported::of(name, source, &["--partial"]).output;
        assert_eq!(output.exits(1).reports(place).reports(cause).stdout, "");
    }
}

#[test]
fn the_content_tells_the_proxy_and_otherwise_the_name_or_the_flag() {
    for ((_, source), proxy) in samples().into_iter().zip(["nginx", "haproxy", "sniproxy"]) {
        assert_eq!(Imported::of("nginx/old.txt", source, &["--json"]).output.json()["from"], proxy);
    }
    let vague = "listen a :443\nserver one 10.0.0.1:443";

    Imported::of("old.txt", vague, &[]).output.exits(1).reports("--from haproxy");
    Imported::of("old.txt", vague, &["--from", "HAProxy"]).leads(&ONE_NAME);
    Imported::whole("haproxy.txt", vague).leads(&ONE_NAME);
    Imported::of("old.txt", "\r\n", &[]).output.exits(1).reports("the file is empty");
    Folder::empty().snigate(&["import", "absent.conf"]).exits(1).reports("can't read the file");
}

#[test]
fn a_fragment_is_read_as_the_inside_of_stream() {
    let whole = nginx("a.test 10.0.0.1:443;", "");

    let imported = Imported::whole("sni.conf", &whole["stream {".len()..whole.len() - 2]);

    imported.leads(&ONE_NAME);
    imported.output.reports("it inherits no `allow`, `deny` or timeout");
}

#[test]
fn includes_are_followed_in_order_from_the_root_and_from_beside_the_file() {
    let folder = Folder::empty();
    folder
        .write("copy/etc/nginx/nginx.conf", nginx("include names.map;", "include /etc/nginx/guards/*.conf;"));
    folder.write("copy/etc/nginx/names.map", "a.test 10.0.0.1:443;");
    folder.write("copy/etc/nginx/guards/1.conf", "allow 10.1.0.0/16;");
    folder.write("copy/etc/nginx/available/rest.conf", "deny all;");
    folder.link("copy/etc/nginx/guards/2.conf", "/etc/nginx/available/rest.conf");
    folder.write("copy/etc/nginx/guards/.0.conf", "allow all;");

    let imported = Imported::within(folder, "copy/etc/nginx/nginx.conf", &["--root", "copy"]);

    imported.output.exits(0).prints("# names.map:1");
    imported.leads(&[("a.test --client 10.1.0.1", "10.0.0.1:443"), ("a.test --client 10.2.0.1", "")]);
}

#[test]
fn a_glob_in_a_folder_of_another_machine_is_missing_and_not_empty() {
    let source = nginx("a.test 10.0.0.1:443;", "include /no/such/guards/*.conf;");

    Imported::partial("nginx.conf", &source, "`--root DIR`").leads(&[("a.test", "")]);
}

#[test]
fn the_output_of_nginx_dash_t_is_a_file_too() {
    let dump = format!(
        "nginx: the configuration file /etc/nginx/nginx.conf syntax is ok\n\
         # configuration file /etc/nginx/nginx.conf:\n{}\n\
         # configuration file /etc/nginx/maps/a.map:\n\na.test 10.0.0.1:443;\n",
        nginx("include /etc/nginx/maps/*.map;", "")
    );

    let imported = Imported::whole("dump.txt", dump);

    imported.leads(&ONE_NAME);
    imported.output.prints("# maps/a.map:2");
}

#[test]
fn haproxys_maps_and_lists_are_followed() {
    let folder = Folder::empty();
    let rules = "tcp-request connection reject unless { src -f staff.lst }\n\
                 use_backend %[req.ssl_sni,lower,map(names.map,b)]";
    folder.write("haproxy.cfg", haproxy(rules));
    folder.write("staff.lst", "\u{feff}# The office\r\n10.1.0.0/16\r\n\r\n");
    folder.write("names.map", "a.test\ta \r\n");

    Imported::within(folder, "haproxy.cfg", &[]).leads(&[
        ("a.test --client 10.1.0.1", "10.0.0.1:443"),
        ("other.test --client 10.1.0.1", "10.0.0.2:443"),
        ("a.test --client 10.2.0.1", ""),
    ]);
}

#[test]
fn haproxys_variables_come_from_the_environment() {
    let folder = Folder::empty();
    folder.write("haproxy.cfg", "listen a\nbind :443\nserver one \"${IMPORTED_HOST}:443\"");
    let import =
        |prefix| run(&mut crate::manual::shell(&folder, &format!("{prefix} snigate import haproxy.cfg")));

    import("IMPORTED_HOST=10.0.0.1").exits(0).prints("10.0.0.1:443");
    import("").exits(1).reports("`IMPORTED_HOST` has no value");
}
