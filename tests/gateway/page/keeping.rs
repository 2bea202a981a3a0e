//! What a refresh leaves as it is: the focus, the selection, scroll positions and menus.

use serde_json::json;

use crate::harness::*;

const WIDTH: u32 = 1280;
const FOCUSED: &str = ":focus";

/// Sixty routes that lead to one backend. `wide` has more names than are shown.
fn routes(backend: &Backend) -> String {
    let names: Vec<_> = (0..30).map(|number| format!("w{number}.test")).collect();
    let route =
        |number| Manifest::route(&format!("x{number}"), [Rule::host(&format!("x{number}.test")).to("all")]);
    yaml![
        Manifest::route("wide", [Rule::matching(json!([{"sniHost": names}])).to("all")]),
        (0..59).map(|number| route(number).to_string()).collect::<String>(),
        Manifest::deployment("all", [backend.address])
    ]
}

#[test]
#[ignore = "needs chromium"]
fn a_button_keeps_the_focus_through_refreshes_and_its_own_use() {
    let backend = Backend::named("all");
    let gateway = Gateway::start(routes(&backend));
    let mut page = Browser::open(&gateway, "", WIDTH);
    page.focus("#routes-pager button:last-child");
    page.press("Tab");
    assert_eq!(page.text(FOCUSED), "and 10 more");
    page.eval("window.blurs = 0; addEventListener('focusout', () => blurs++)");

    // The focused row is overtaken, and then overtakes.
    gateway.who_serves("x5.test");
    page.wait_for("#routes strong", "x5");
    assert!((0..2).all(|_| gateway.who_serves("w0.test") == "all"));
    page.wait_for("#routes strong", "wide");
    page.press("Enter");
    page.wait_for("#routes", "w29.test");
    assert_eq!(page.text(FOCUSED), "show fewer");
    page.press("Enter");
    page.wait_for(FOCUSED, "and 10 more");
    assert_eq!(page.eval("blurs"), 0);

    page.focus("#routes-pager button:last-child");
    page.press("Enter");
    page.wait_for("#routes-note", "51–60 of 60");
    page.press("Enter");
    page.wait_for_refresh();
    assert_eq!(page.text(FOCUSED), "Next");
    page.wait_for("#routes-note", "51–60 of 60");

    // With the pager gone, Tab carries on from its section.
    gateway.reload(site("shop", "shop.test", backend.address));
    page.wait_for("#routes strong", "shop");
    assert_eq!(page.eval("document.activeElement.id"), "routes-section");
    page.assert_no_fault();
}

#[test]
#[ignore = "needs chromium"]
fn selections_and_scroll_positions_outlast_new_figures() {
    let backend = Backend::named("all");
    let gateway = Gateway::start(routes(&backend));
    let mut page = Browser::open(&gateway, "", WIDTH);
    let mut open = Vec::new();
    for select in [
        "selectAllChildren(document.querySelector('#summary'))",
        "setBaseAndExtent(document.querySelector('#reload'), 0, document.querySelector('#endpoints'), 2)",
    ] {
        let selected = page.eval(&format!("getSelection().{select}; String(getSelection())"));
        page.wait_for("#notice", "paused");
        open.push(gateway.open(Hello::to("x9.test").bytes()));
        open.last().unwrap().greeting().unwrap();
        page.wait_for_refresh();
        assert_eq!(page.eval("String(getSelection())"), selected);
    }
    page.click("#routes-pager button:last-child");
    page.wait_for("#routes-note", "51–60");
    page.wait_for("#summary", "2 of at most");
    page.click("#routes-pager button:first-child");
    page.wait_for("#routes strong", "x9");

    page.type_in("[name=host]", "half.typed");
    let state = "[scrollY, document.activeElement.value, document.activeElement.selectionStart, document.activeElement.selectionEnd]";
    page.eval("document.activeElement.setSelectionRange(2, 6); scrollTo(0, 1500)");
    open.push(gateway.open(Hello::to("x9.test").bytes()));
    page.wait_for("#summary", "3 of at most");
    assert_eq!(page.eval(state), json!([1500, "half.typed", 2, 6]));
    page.assert_no_fault();
}

#[test]
#[ignore = "needs chromium"]
fn explain_keeps_its_ingress_and_names_it() {
    let office = Manifest::ingress("office").listen([free_address()]);
    let public = yaml![Manifest::ingress("default"), site("shop", "shop.test", "127.0.0.1:1")];
    let both = yaml![
        public,
        office,
        Manifest::route("staff", [Rule::host("shop.test").to("shop")]).meta("public-ingress", "office")
    ];
    let gateway = Gateway::start(&both);
    let mut page = Browser::open(&gateway, "", WIDTH);
    page.type_in("[name=host]", "shop.test");
    page.press("Enter");
    page.wait_for("#explanation", "shop.test, on ingress default\nRoute shop,");

    page.focus("select");
    page.press(" ");
    page.wait_until("document.querySelector('select').matches(':open')");
    page.press("ArrowDown");
    page.wait_for_refresh();
    assert_eq!(page.eval("document.querySelector('select').matches(':open')"), true);
    page.press("Enter");
    let of_office = "shop.test, on ingress office\nRoute staff,";
    page.wait_for("#explanation", of_office);

    gateway.reload(yaml![both, Manifest::ingress("another").listen([free_address()])]);
    page.wait_for("select", "another");
    assert_eq!(page.eval("document.querySelector('select').value"), "office");
    page.reload();
    page.wait_for("#explanation", of_office);
    assert_eq!(page.eval("document.querySelector('select').value"), "office");

    gateway.reload(&public);
    page.wait_for("#explanation", "no one ingress is named `office`");
    gateway.reload(&both);
    page.wait_for("#explanation", of_office);
    page.assert_no_fault();
}
