//! The page at `/`, in a real browser.

mod finding;
mod keeping;
mod shares;
mod ways;

use serde_json::json;

use crate::harness::*;

const MARKUP: &str = "<img/src=x/onerror=document.body.remove()>";
const DESKTOP: u32 = 1280;
const PHONE: u32 = 390;
const FIRST_ROUTE: &str = "#routes td strong";

fn canary(stable: &Backend, canary: &Backend, weight: i64) -> String {
    let rule = Rule::host("shop.test").weighted("stable", 100 - weight).weighted("canary", weight);
    yaml![
        Manifest::route("shop", [rule]).spec("description", "The web shop"),
        Manifest::deployment("stable", [stable.address]),
        Manifest::deployment("canary", [canary.address])
    ]
}

#[test]
fn the_page_is_self_contained() {
    let gateway = Gateway::start(site("shop", "shop.test", "127.0.0.1:1"));
    let page = http(gateway.admin, "GET", "/").unwrap().body.replace("http://www.w3.org/2000/svg", "");
    assert!(page.starts_with("<!doctype html>") && !page.contains("://") && !page.contains("src="));
}

#[test]
#[ignore = "needs chromium"]
fn a_large_table_can_be_searched_and_paged_and_markup_stays_text() {
    let backend = Backend::named("shop");
    let route = Manifest::route("NAME", [Rule::host("NAME.test").to("shop")]).to_string();
    let many: String = (0..10_000).map(|number| route.replace("NAME", &format!("tenant-{number}"))).collect();
    let marked = Manifest::route(MARKUP, [Rule::host("marked.test").to("shop")]);
    let gateway = Gateway::start(yaml![many, marked, Manifest::deployment("shop", [backend.address])]);
    assert!((7300..7360).all(|number| gateway.who_serves(&format!("tenant-{number}.test")) == "shop"));
    assert_eq!(["marked.test", MARKUP].map(|host| gateway.who_serves(host)), ["shop", "nobody"]);
    gateway.expect_reload("error", |folder| {
        folder.write("config/bad.yaml", format!("kind: TlsRoute\napiVersion: {MARKUP}\n"))
    });

    let mut page = Browser::open(&gateway, "host=marked.test", DESKTOP);
    page.wait_for(FIRST_ROUTE, MARKUP);
    page.wait_for("#explanation", &format!("Route {MARKUP}, rule 0"));
    page.wait_for("#error", &format!("`{MARKUP}` is the wrong `apiVersion`"));
    page.wait_for("#refused", &MARKUP.to_lowercase());
    assert_eq!(page.eval("document.images.length"), 0);
    page.assert_no_fault();

    page.wait_for("#routes-note", "1–50 of 10,001");
    page.click("#routes-pager button:last-child");
    page.wait_for("#routes-note", "51–100 of 10,001");
    page.wait_for(FIRST_ROUTE, "tenant-7349");

    page.type_in("#search", "tenant-73");
    page.wait_for("#routes-note", "1–50 of 111 found among 10,001");
    assert_eq!(page.text(FIRST_ROUTE), "tenant-73");
    page.type_in("#search", "tenant-9876.test");
    page.wait_for(FIRST_ROUTE, "tenant-9876");
    page.wait_for("#endpoints", &backend.address.to_string());
}

#[test]
#[ignore = "needs chromium"]
fn a_refused_name_outlasts_a_flood_and_can_be_found() {
    let gateway = Gateway::start(site("shop", "shop.test", "127.0.0.1:1"));
    gateway.who_serves("typo.test");
    for _ in 0..120 {
        gateway.open("GET / HTTP/1.1\r\n\r\n").rest();
    }
    let mut page = Browser::open(&gateway, "", DESKTOP);
    page.wait_for("#refused", "typo.test");
    page.type_in("#search", "typo");
    page.wait_until("document.querySelectorAll('#refused tr').length == 2");
    page.wait_for("#refused td[data-heading=Ingress]", "default");
}

#[test]
#[ignore = "needs chromium"]
fn it_says_when_it_is_paused_or_old() {
    let gateway = Gateway::start(site("shop", "shop.test", "127.0.0.1:1"));
    let mut page = Browser::open(&gateway, "", DESKTOP);
    page.eval("getSelection().selectAllChildren(document.querySelector('#routes td'))");
    page.wait_for("#notice", "paused");
    page.eval("getSelection().removeAllRanges()");
    page.wait_until("document.querySelector('#notice').hidden");

    page.eval("document.body.style.height = '5000px'; scrollTo(0, 3000)");
    gateway.process.while_stopped(|| page.wait_for("#notice", "This is old"));
    page.wait_for("#state", "serving");
    gateway.kill();
    page.wait_for("#notice", "This is old");
    assert_eq!(page.eval("[document.querySelector('#notice').getBoundingClientRect().top].every(top => top >= 0 && top < 200)"), true);
}

#[test]
#[ignore = "needs chromium"]
fn shares_and_explanations_follow_the_gateway() {
    let stable = Backend::named("stable");
    let newer = Backend::named("canary");
    let enforced = Domain::new("api", "api.test").enforced().at(stable.address);
    let gateway = Gateway::options().builtin_ca().start(yaml![canary(&stable, &newer, 10), enforced]);
    gateway.reload(yaml![canary(&stable, &newer, 50), enforced]);
    wait_for("a turn of the canary", "canary".to_owned(), || gateway.who_serves("shop.test"));
    drop(newer);

    // The canary's connections from before are outside the window.
    let mut page = Browser::open(&gateway, "q=shop&host=shop.test", DESKTOP);
    assert!((0..20).all(|_| gateway.who_serves("shop.test") == "stable"));
    page.wait_for("#routes", "100% (set 50%; 100% now)");
    page.wait_for("#routes", "The web shop");
    page.wait_for("#window", "in the last");
    page.wait_for("#endpoints", "Connection refused");
    page.wait_for("#explanation", "50% to canary");
    gateway.reload(yaml![canary(&stable, &stable, 25), enforced]);
    page.wait_for("#explanation", "25% to canary");

    page.type_in("[name=host]", "api.test");
    page.click("#explain button");
    page.wait_for("#explanation", "Denied: ");
    assert!(!page.text("#explanation").contains('%'));
}

#[test]
#[ignore = "needs chromium"]
fn cut_lists_say_so() {
    let stable = Backend::named("stable");
    let newer = Backend::named("canary");
    let names: Vec<_> = (0..30).map(|number| format!("customer-{number}.apps.example.test")).collect();
    let wide = Manifest::route("apps", [Rule::matching(json!([{"sniHost": names}])).to("gone")]);
    let pending: String = (0..60)
        .map(|number| Domain::new(&format!("d{number}"), &format!("d{number}.test")).alone().to_string())
        .collect();
    let failed = ["aa", "zz"].map(|name| Domain::new(name, "zz.test").at(stable.address)).concat();
    let gateway = Gateway::options().builtin_ca().start(yaml![
        canary(&stable, &newer, 10),
        wide,
        Manifest::deployment("gone", [free_address()]),
        pending,
        failed
    ]);
    gateway.wait_for_domain("zz", "Failed", "");
    assert_eq!(gateway.who_serves(&names[0]), "nobody");
    let _traffic = Traffic::connections(gateway.address, "shop.test");

    let mut page = Browser::open(&gateway, "host=shop.test", DESKTOP);
    page.wait_for("#domains td", "zz.test");
    page.wait_for("#domains-note", "1–50 of 62");
    page.click("#domains-pager button:last-child");
    page.wait_for("#domains-note", "51–62 of 62");
    page.wait_for("#routes", "% (set 90%)");
    page.wait_for("#routes", "and 10 more");
    page.click("#routes button");
    page.wait_for("#routes", &names[29]);
}

#[test]
#[ignore = "needs chromium"]
fn long_names_and_many_rows_fit_every_width() {
    let stable = Backend::named("stable");
    let newer = Backend::named("canary");
    let long = "averyveryverylongnamewithoutanybreak".repeat(3);
    let label = &long[..60];
    let host = format!("{label}.{label}.example.test");
    let names: Vec<_> = (0..30).map(|number| format!("customer-{number}.bücher.test")).collect();
    let rules = [
        Rule::host(&host).to(&long).to("stable").marked("standby").action("maxConnectionsPerClient", 100),
        Rule::matching(json!([{"sniHost": names}])).to("canary"),
    ];
    let many: String =
        (0..60).map(|n| site(&format!("tenant-{n}"), &format!("t{n}.test"), "127.0.0.1:1")).collect();
    let gateway = Gateway::options().builtin_ca().start(yaml![
        Manifest::ingress("default"),
        Manifest::ingress(&long).listen([free_address()]),
        canary(&stable, &newer, 10),
        Manifest::route(&long, rules).spec("description", format!("{long} \u{202e}{MARKUP}")),
        Manifest::deployment(&long, [format!("unix:/nowhere/{label}.sock")]).spec("checksClient", true),
        Domain::new(label, &format!("www.{host}")).alone(),
        Domain::new("books", "xn--bcher-kva.test").at(stable.address),
        many
    ]);
    assert_eq!([&host, &format!("typo.{host}")].map(|host| gateway.who_serves(host)), ["stable", "nobody"]);
    let _traffic = Traffic::connections(gateway.address, "shop.test");

    let mut page = Browser::open(&gateway, &format!("host={host}"), DESKTOP);
    page.wait_for("#routes", "% (set 90%)");
    page.wait_for("#routes", &format!("\\u{{202e}}{MARKUP}"));
    page.wait_for("#routes", "customer-0.bücher.test");
    page.wait_for("#domains", "bücher.test");
    page.wait_for("#explanation", "standby; 100% now");
    let overflowing = "[...document.querySelectorAll('html, section, td, th, .share')]
        .filter(node => node.scrollWidth > node.clientWidth).map(node => node.outerHTML.slice(0, 200))";
    for width in [1920, DESKTOP, 1100, 1024, 901, 768, PHONE, 320] {
        page.resize(width);
        if [DESKTOP, 1024, PHONE].contains(&width) {
            let path = format!("{}/page-{width}.png", env!("CARGO_TARGET_TMPDIR"));
            std::fs::write(path, page.screenshot()).unwrap();
        }
        assert_eq!(page.eval(overflowing), json!([]), "at {width} px");
    }
    page.assert_no_fault();
}
