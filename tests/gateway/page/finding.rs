//! What the filter finds, and in which order. The gateway decides both, so most of this needs no browser.

use serde_json::{Value, json};

use crate::harness::*;

/// `/status` as the page asks for it.
fn search(gateway: &Gateway, text: &str) -> Value {
    let text: String = form_urlencoded::byte_serialize(text.as_bytes()).collect();
    gateway.json(&format!("/status?limit=50&related=true&q={text}"))
}

fn column(rows: &Value, key: &str) -> Value {
    rows.as_array().unwrap().iter().map(|row| row[key].clone()).collect()
}

#[test]
fn an_exact_full_name_comes_before_the_same_name_in_other_scopes() {
    let backend = Backend::manual();
    let tenant = |number| {
        let namespace = format!("tenant{number}");
        yaml![
            Manifest::route("api", [Rule::host(&format!("api.{namespace}.test")).to("api")])
                .meta("namespace", &namespace),
            Manifest::deployment("api", [backend.address]).meta("namespace", &namespace)
        ]
    };
    let tenants: String = (0..300).map(tenant).collect();
    let domain = |name, namespace, host| Domain::new(name, host).alone().meta("namespace", namespace);
    let gateway = Gateway::options().builtin_ca().start(yaml![
        tenants,
        site("api", "plain.test", backend.address),
        site("rapid", "rapid.test", backend.address),
        domain("web-old", "dev", "a.web.test"),
        domain("web", "dev", "b.web.test"),
        domain("web", "adev", "c.web.test"),
        domain("www", "dev", "web.test")
    ]);
    let _links = ["api.tenant7.test", "rapid.test", "rapid.test"].map(|host| gateway.link(host, &backend));

    for text in ["api", "API"] {
        let status = search(&gateway, text);
        assert_eq!([&status["routes"][0]["name"], &status["routes"][1]["name"]], ["api", "tenant7/api"]);
        let backends = column(&status["endpoints"], "deploymentConfig");
        assert_eq!([&backends[0], &backends[1]], ["api", "tenant7/api"]);
    }
    assert_eq!(search(&gateway, "tenant29/api")["routes"][0]["name"], "tenant29/api");
    assert_eq!(gateway.json("/status?q=api")["routes"][0]["name"], "api");
    wait_until("the Domains", || gateway.json("/status")["domainCount"] == 4);
    for (text, host) in
        [("dev/web", "b.web.test"), ("web.test", "web.test"), ("https://web.test/", "web.test")]
    {
        assert_eq!(search(&gateway, text)["domains"][0]["host"], host, "{text}");
    }
}

#[test]
fn a_route_is_found_by_all_that_names_it() {
    let nameserver = Nameserver::start();
    nameserver.answer("store.internal", &[[127, 0, 0, 1]]);
    let backend = Backend::named("store");
    let port = backend.address.port();
    let gateway = Gateway::options().args(&["--nameserver", &nameserver.address.to_string()]).start(yaml![
        Manifest::route("shop", [Rule::host("bücher.test").to("warehouse")])
            .spec("description", "Größter Laden"),
        Manifest::deployment("warehouse", [format!("store.internal.:{port}")]),
        site("blog", "blog.test", "127.0.0.2:1")
    ]);
    gateway.wait_until_served_by("xn--bcher-kva.test", "store");

    for text in [
        "warehouse",
        &backend.address.to_string(),
        &format!("https://{}/health", backend.address),
        "store.internal",
        &format!("store.internal:{port}"),
        "größter laden",
        "bücher.test",
        "BÜCH",
        "xn--bcher-kva.test",
        "bücher.test:443",
        " https://bücher.test:8443/cart?item=1#top ",
    ] {
        let status = search(&gateway, text);
        assert_eq!(column(&status["routes"], "name"), json!(["shop"]), "{text}");
        assert_eq!(column(&status["endpoints"], "address"), json!([backend.address]), "{text}");
    }
    assert_eq!(search(&gateway, "shop")["endpoints"][0]["written"], format!("store.internal.:{port}"));

    assert_eq!(gateway.who_serves("xn--mnchen-3ya.test"), "nobody");
    gateway.wait_for_outcome("no_route", 1);
    for text in ["münchen", "https://münchen.test/"] {
        assert_eq!(
            column(&search(&gateway, text)["refused"], "sni"),
            json!(["xn--mnchen-3ya.test"]),
            "{text}"
        );
    }
}

#[test]
fn a_removed_backend_is_found_for_as_long_as_it_has_connections() {
    let nameserver = Nameserver::start();
    nameserver.answer("old.internal", &[[127, 0, 0, 1]]);
    let old = Backend::manual();
    let blog = site("blog", "blog.test", "127.0.0.2:1");
    let shop = |backend: &str, endpoint: &str| {
        let route =
            Manifest::route("shop", [Rule::host("www.test").to(backend)]).spec("description", "Books");
        yaml![route, Manifest::deployment(backend, [endpoint]), blog]
    };
    let options = Gateway::options().args(&["--nameserver", &nameserver.address.to_string()]);
    let gateway = options.start(shop("blue", &format!("old.internal.:{}", old.address.port())));
    let link = gateway.link("www.test", &old);
    let shows_it = |text: &str| {
        let status = search(&gateway, text);
        let mut rows = status["endpoints"].as_array().unwrap().iter();
        rows.any(|row| row["deploymentConfig"] == "blue" && row["state"] == "removed")
    };

    gateway.reload(shop("green", "127.0.0.3:1"));
    wait_until("the old endpoint to be removed", || shows_it(""));
    for text in ["shop", "books", "https://www.test/", "blue", &old.address.to_string(), "old.inter"] {
        assert!(shows_it(text), "{text}");
        assert_eq!(column(&search(&gateway, text)["routes"], "name"), json!(["shop"]), "{text}");
    }
    assert!(!shows_it("blog"));
    let progress = gateway.json(&format!("/drained?endpoint=old.internal.:{}", old.address.port()));
    assert_eq!([&progress["drained"], &progress["connections"]], [&json!(false), &json!(1)]);

    gateway.reload(&blog);
    assert!(shows_it("shop") && shows_it("www.test") && !shows_it("blog"));
    drop(link);
    wait_until("the old endpoint to go", || !shows_it("shop"));
}

#[test]
fn the_worst_endpoints_come_first() {
    let busy = Backend::manual();
    let dead = free_address();
    let idle: Vec<_> = (1..=100).map(|host| format!("127.0.1.{host}:1")).collect();
    let manifests = |drain: &[String]| {
        let rules = ["busy", "dead", "idle", "well"].map(|name| Rule::host(&format!("{name}.test")).to(name));
        yaml![
            Manifest::route("shop", rules),
            Manifest::deployment("busy", [busy.address]).spec("drain", drain),
            Manifest::deployment("dead", [dead]),
            Manifest::deployment("idle", &idle).spec("drain", &idle[..]),
            Manifest::deployment("well", [busy.address])
        ]
    };
    let gateway = Gateway::start(manifests(&[]));
    let _links = ["busy.test", "well.test", "well.test"].map(|host| gateway.link(host, &busy));
    gateway.reload(manifests(&[busy.address.to_string()]));
    assert_eq!(gateway.who_serves("dead.test"), "nobody");

    for text in ["", "shop", "127."] {
        let backends = column(&search(&gateway, text)["endpoints"], "deploymentConfig");
        assert_eq!(backends.as_array().unwrap()[..3], ["dead", "busy", "idle"], "{text}");
    }
}

#[test]
#[ignore = "needs chromium"]
fn the_filter_survives_a_reload_and_shows_the_rule_that_it_finds() {
    let rules = (0..30).map(|number| Rule::host(&format!("r{number}.bücher.test")).to("shop"));
    let gateway = Gateway::start(yaml![
        Manifest::route("shop", rules),
        Manifest::deployment("shop", ["127.0.0.1:1"]),
        site("blog", "blog.test", "127.0.0.2:1")
    ]);
    let url = "https://r27.bücher.test/a?b=c&d=<i>+%#e";
    let mut page = Browser::open(&gateway, "", 1280);
    page.type_in("#search", url);
    page.wait_for("#routes-note", "1 found among 2");
    page.reload();
    assert_eq!(page.eval("document.querySelector('#search').value"), url);
    page.wait_for("#routes-note", "1 found among 2");
    page.wait_for("#routes", "r27.bücher.test");
    page.wait_for("#routes", "and 10 more rules");

    page.type_in("#search", " ");
    page.wait_for("#routes", "blog.test");
    assert_eq!(page.eval("location.search"), "");
    page.assert_no_fault();
}
