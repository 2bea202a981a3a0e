//! The page at `/`, in a real browser.

use std::process::Command;

use crate::harness::*;

const MARKUP: &str = "<img/src=x/onerror=document.body.remove()>";

/// The document once its script has run for a while.
fn render(gateway: &Gateway, query: &str) -> String {
    let profile = Folder::empty();
    let mut chromium = Command::new("chromium");
    chromium.args([
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--no-proxy-server",
        "--disable-sync",
    ]);
    chromium.args([
        "--disable-background-networking",
        "--disable-component-update",
        "--virtual-time-budget=2500",
        "--dump-dom",
    ]);
    chromium.arg(format!("--user-data-dir={}", profile.path("").display()));
    chromium.args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
    let dom = run(chromium.arg(format!("http://{}/?{query}", gateway.admin))).exits(0).stdout.clone();
    dom.split("<script>").next().unwrap().to_owned()
}

#[test]
fn the_page_is_self_contained() {
    let gateway = Gateway::start(site("shop", "shop.test", "127.0.0.1:1"));
    let page = http(gateway.admin, "GET", "/").unwrap().body.replace("http://www.w3.org/2000/svg", "");
    assert!(page.starts_with("<!doctype html>") && !page.contains("://") && !page.contains("src="));
}

#[test]
#[ignore = "needs chromium"]
fn it_shows_a_large_table_and_markup_stays_text() {
    let backend = Backend::named("shop");
    let route = Manifest::route("NAME", [Rule::host("NAME.test").to("shop")]).to_string();
    let many: String = (0..10_000).map(|number| route.replace("NAME", &format!("r{number}"))).collect();
    let marked = Manifest::route(MARKUP, [Rule::host("marked.test").to("shop")]);
    let gateway = Gateway::start(yaml![many, marked, Manifest::deployment("shop", [backend.address])]);
    assert_eq!(["marked.test", MARKUP].map(|host| gateway.who_serves(host)), ["shop", "nobody"]);
    gateway.expect_reload("error", |folder| {
        folder.write("config/bad.yaml", format!("kind: TlsRoute\napiVersion: {MARKUP}\n"))
    });

    let page = render(&gateway, "host=marked.test");
    let escaped = MARKUP.replace('<', "&lt;").replace('>', "&gt;");
    assert!(!page.contains("<img") && page.matches("<tr").count() < 100, "{page}");
    for text in [
        &format!("<strong class=\"\">{escaped}</strong>"),
        &format!("Route {escaped}, rule 0"),
        &format!("apiVersion: {escaped}"),
        &escaped.to_lowercase(),
        "no rule matches this name",
        "50 of 10,001",
        "100% (set 100%)",
        "● healthy",
        "<svg",
    ] {
        assert!(page.contains(text), "{text} is not in {page}");
    }
    assert!(render(&gateway, "q=r9876").contains("r9876.test"));
}
