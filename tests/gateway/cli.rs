//! Flags, variables and exit statuses.

use crate::harness::*;

fn shop() -> String {
    site("shop", "shop.test", free_address())
}

#[test]
fn help_and_version_go_to_standard_output() {
    let help = run(snigate().arg("--help"));
    for command in ["run", "check", "explain", "demo"] {
        help.exits(0).prints(command);
    }
    let version = run(snigate().arg("--version"));
    version.exits(0).prints(env!("CARGO_PKG_VERSION"));
}

#[test]
fn wrong_usage_exits_with_2() {
    let folder = Folder::with(shop());
    let mistakes: [&[&str]; 7] = [
        &["serve"],
        &["check", "--no-such-flag"],
        &["check", "--listen", "nonsense"],
        &["check", "--workers", "0"],
        &["check", "--drain-timeout", "30"],
        &["check", "--scope", "project"],
        &["check", "--scope", "colour=red"],
    ];
    for args in mistakes {
        let output = folder.snigate(args);
        output.exits(2).reports(args[args.len() - 1]);
        assert_eq!(output.stdout, "");
    }
}

#[test]
fn check_and_explain_accept_the_flags_of_run_and_bind_nothing() {
    let occupant = Backend::manual();
    let taken = occupant.address;
    let flags = format!("--listen {taken} --admin {taken} --workers 3 --drain-timeout 1m --no-splice");
    let flags: Vec<_> = flags.split(' ').collect();
    let folder = Folder::with(shop());

    for command in [&["check"][..], &["explain", "shop.test"]] {
        folder.snigate(&[command, &flags].concat()).exits(0);
    }
}

#[test]
fn a_variable_stands_in_for_its_flag_and_yields_to_it() {
    let folder = Folder::empty();
    folder.write("good/main.yaml", shop());
    folder.write("bad/main.yaml", "broken: [");
    let check = |variable, args: &[&str]| {
        let mut command = snigate();
        command.current_dir(folder.path("")).arg("check").args(args);
        run(command.env("SNIGATE_CONFIG", variable))
    };

    check("good", &[]).exits(0);
    check("bad", &[]).exits(1);
    check("bad", &["--config", "good"]).exits(0);
}

#[test]
fn a_missing_configuration_is_named() {
    let output = Folder::empty().snigate(&["check", "--config", "no/such/folder"]);
    output.exits(1).says("no/such/folder");
}

#[test]
fn run_refuses_a_bad_configuration() {
    let folder = Folder::with(shop().replace("sniHost", "sniHosts"));
    let listen = free_address().to_string();

    let output = folder.snigate(&["run", "--listen", &listen, "--admin", "off"]);

    output.exits(1).says("main.yaml:").says("sniHosts");
}

#[test]
fn run_names_an_address_that_is_taken() {
    let occupant = Backend::manual();
    let taken = occupant.address.to_string();
    let free = free_address().to_string();
    let folder = Folder::with(shop());

    for (listen, admin) in [(&taken, &free), (&free, &taken)] {
        let output = folder.snigate(&["run", "--listen", listen, "--admin", admin]);
        output.exits(1).says(&taken);
    }
}

#[test]
fn two_gateways_never_share_an_address() {
    let first = Gateway::start(shop());
    let listen = first.address.to_string();

    let second = Folder::with(shop()).snigate(&["run", "--listen", &listen, "--admin", "off"]);

    second.exits(1).says(&listen);
}

#[test]
fn run_logs_to_standard_error_only() {
    let gateway = Gateway::start(shop());

    gateway.wait_for_log(&gateway.address.to_string());

    assert_eq!(gateway.process.stdout(), "");
}

#[test]
fn an_empty_variable_is_unset() {
    let folder = Folder::with(site("shop", "shop.test", "127.0.0.1:1"));
    let help = folder.snigate(&["run", "--help"]).stdout;
    let words = help.split(|c: char| !c.is_ascii_uppercase() && c != '_');
    let variables: Vec<_> =
        words.filter(|word| word.starts_with("SNIGATE_")).map(|name| (name, "")).collect();
    assert!(variables.contains(&("SNIGATE_ACCESS_LOG", "")));
    run(snigate().arg("check").envs(variables).current_dir(folder.path(""))).exits(0).prints("ok: 1 route");
}

#[test]
fn route_serves_names_without_a_file() {
    let [a, b, apps] = ["a", "b", "apps"].map(Backend::named);
    let routes = [
        format!("--route=Shop.test={}, {}", a.address, b.address),
        format!("--route=*.apps.test={}", apps.address),
    ];
    let routes = routes.each_ref().map(String::as_str);
    let gateway = Gateway::options().args(&routes).start_in(Folder::empty());
    let hosts = ["shop.test", "shop.test", "x.apps.test", "other.test"];
    assert_eq!(hosts.map(|host| gateway.who_serves(host)), ["a", "b", "apps", "nobody"]);
    gateway
        .folder
        .snigate(&["check", routes[0], routes[1]])
        .exits(0)
        .prints("ok: 2 routes on 1 ingress; 0 errors, 0 warnings");
    gateway.folder.snigate(&["explain", "x.apps.test", routes[1]]).exits(0).prints(&apps.address.to_string());
}

#[test]
fn every_backend_that_would_loop_is_named() {
    let folder = Folder::with(yaml![
        site("shop", "shop.test", "127.0.0.1:1"),
        site("blog", "blog.test", "127.0.0.1:8443"),
        site("wiki", "wiki.test", "127.0.0.1:8443"),
    ]);
    folder.snigate(&["check", "--config", "config"]).exits(1).says("own listener").prints("2 errors");
}

#[test]
fn route_is_judged_with_the_files_and_its_mistakes_are_named() {
    let folder = Folder::with(site("shop", "shop.test", "127.0.0.1:1"));
    let check = |route| folder.snigate(&["check", "--config", "config", "--route", route]);
    check("blog.test=127.0.0.1:2").exits(0).prints("2 routes");
    check("shop.test=127.0.0.1:2").exits(1).says("both match").reports("--route");
    check("blog.test=127.0.0.1:8443").exits(1).says("own listener");
    for (route, cause) in [
        ("blog.test", "NAME=ADDRESS"),
        ("https://blog.test=a", "URL"),
        ("a=b:99999", "not a port"),
        ("a=b,c=d", "of its own"),
    ] {
        check(route).exits(2).reports(cause);
    }
}
