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
    let (taken, free) = (occupant.address.to_string(), free_address().to_string());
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
