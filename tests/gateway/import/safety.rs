//! An import lets nobody reach more than the source did, and prints no secret.

use super::{Imported, haproxy, nginx, sniproxy};
use crate::harness::*;

const UNKNOWN: &str = "the import doesn't know this directive";

#[test]
fn an_unknown_directive_closes_only_what_it_may_bear_on() {
    let other_server = "server { listen 8443; proxy_pass 10.0.0.2:443; }";
    let by_nginx = nginx("a.test 10.0.0.1:443;", "js_access main.judge;").replacen('\n', other_server, 1);
    let by_haproxy = haproxy("use_backend c if { req.ssl_sni -i c.test }\ndefault_backend a") + "filter spoe";
    let by_sniproxy = sniproxy(".* 10.0.0.1") + "listener 8443 {\nprotocol tls\nacl deny_except\n}\n";

    Imported::partial("nginx.conf", &by_nginx, UNKNOWN)
        .leads(&[("--ingress port-443 a.test", ""), ("--ingress port-8443", "10.0.0.2:443")]);
    Imported::partial("haproxy.cfg", &by_haproxy, UNKNOWN)
        .leads(&[("c.test", ""), ("a.test", "10.0.0.1:443")]);
    Imported::partial("sniproxy.conf", &by_sniproxy, UNKNOWN)
        .leads(&[("--ingress port-8443 a.test", ""), ("--ingress port-443 a.test", "10.0.0.1:443")]);
}

#[test]
fn a_guard_that_cant_be_carried_refuses_its_name_and_leaves_it_to_no_default() {
    let rules = "tcp-request content reject if { req.ssl_sni -i admin.test } !{ lua.is_staff }\n\
                 use_backend b if { req.ssl_sni -i admin.test }\ndefault_backend a";

    Imported::partial("haproxy.cfg", &haproxy(rules), "haproxy.cfg:4")
        .leads(&[("admin.test", ""), ("a.test", "10.0.0.1:443")]);
}

#[test]
fn a_missing_list_refuses_all_that_it_might_have_taken() {
    let by_nginx = nginx("a.test 10.0.0.1:443;\ninclude blocked.map;\ndefault 10.0.0.2:443;", "");
    let by_haproxy = haproxy(
        "use_backend a if { req.ssl_sni -i a.test }\nuse_backend c if { src -f staff.lst }\ndefault_backend b",
    );

    for (name, source) in [("nginx.conf", by_nginx), ("haproxy.cfg", by_haproxy)] {
        Imported::partial(name, &source, "is missing").leads(&[("a.test", "10.0.0.1:443"), ("b.test", "")]);
    }
}

#[test]
fn a_lost_semicolon_cant_swallow_a_guard() {
    let source = nginx("a.test 10.0.0.1:443;", "access_log off\ndeny all;");

    Imported::partial("nginx.conf", &source, "look for a missing `;`").leads(&[("a.test", "")]);
}

#[test]
fn a_side_door_in_the_source_fails_and_is_never_declared_safe() {
    let rules = "tcp-request content reject if { req.ssl_sni -i admin.test } !{ src 10.0.0.0/8 }\n\
                 use_backend a if { req.ssl_sni -i admin.test www.test }";

    let imported = Imported::partial("haproxy.cfg", &haproxy(rules), "the source has a hole");

    imported.output.reports("`checksHost: true`");
    assert!(!imported.output.stdout.contains("checks"), "{}", imported.output);
    imported.leads(&[("admin.test --client 192.0.2.1", "")]);
}

#[test]
fn an_open_proxy_says_so_and_keeps_the_default_reach() {
    let imported = Imported::whole("sniproxy.conf", sniproxy(".* *"));

    imported.output.prints(r#"allow: [0.0.0.0/0, "::/0"]"#);
    imported
        .output
        .reports("this is an open proxy")
        .reports("private ones and this machine are out of its reach");
    assert!(!imported.output.stdout.contains("reach"), "{}", imported.output);
}

#[test]
fn no_password_or_key_is_printed() {
    const SECRET: &str = "hunter2Secret";
    let by_haproxy = haproxy(
        "default_backend c\nfrobnicate SECRET\nSECRET\ntcp-request content lua.check SECRET",
    ) + "server two 10.0.1.2:443 check SECRET\n\
           listen db\nbind :5432\noption httpchk GET /ready?x=SECRET\nserver a 10.0.2.1:5432 check\n\
           listen cache\nbind :6379\noption tcp-check\ntcp-check send AUTH\\ SECRET\nserver a 10.0.2.2:6379 check\n\
           listen web\nbind :8443\noption httpchk\nhttp-check send hdr Authorization SECRET\nserver a 10.0.2.3:443 check\n\
           listen stats\nmode http\nbind :8404\nstats auth admin:SECRET\n\
           userlist staff\nuser root insecure-password SECRET\nglobal\nsetenv KEY SECRET\ncluster-secret SECRET\n";
    let by_nginx = nginx("a.test user:SECRET@10.0.0.1:443;", "set $key SECRET;\nauth_key SECRET;\nSECRET;")
        + "http { server { location / { proxy_pass https://user:SECRET@10.0.0.1; } } }";
    let sources = [
        ("haproxy.cfg", by_haproxy),
        ("haproxy.cfg", "global\nstats auth \"admin:SECRET\n".to_owned()),
        ("nginx.conf", by_nginx),
        ("nginx.conf", "stream { auth_key SECRET }".to_owned()),
        ("sniproxy.conf", sniproxy("a.test user:SECRET@10.0.0.1") + "password SECRET\n"),
    ];

    for (name, source) in sources {
        for flags in [&["--partial"][..], &["--partial", "--json"]] {
            let output = Imported::of(name, source.replace("SECRET", SECRET), flags).output;
            let printed = output.exits(1).stdout.clone() + &output.stderr;
            assert!(!printed.to_lowercase().contains(&SECRET.to_lowercase()), "{output}");
        }
    }
}

#[test]
fn the_sources_text_stays_text() {
    let source = r##"
        listen "x}\n---\nkind: \x1b[2J"
            bind :443
            option httpchk GET "/a,b}:c"
            http-check expect string "ok\", checksHost: true, x: \"'"
            server one 10.0.0.1:443 check
    "##;
    let folder = Folder::empty();
    folder.write("haproxy\nallow: all.cfg", source);

    let Imported { folder, output } = Imported::within(folder, "haproxy\nallow: all.cfg", &[]);

    output.exits(0).prints(r#"path: "/a,b}:c", expect: "ok\", checksHost: true, x: \"'""#);
    folder.check().exits(0);
    assert_eq!(output.stdout.lines().filter(|line| line.starts_with("kind:")).count(), 2, "{output}");
    assert!(!output.to_string().contains(['\x1b', '\r']) && !output.stdout.contains("\nallow"), "{output}");
}
