//! The state folder: requests, damage, permissions, hooks and the lock.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::Command;

use crate::harness::*;

const HOST: &str = "api.test";
const NOBODY: u32 = 65534;
const PAIR: &str = "state/certificates/dev/api";

/// A Domain whose workload is down.
fn manifests(name: &str) -> String {
    Domain::new(name, &format!("{name}.test")).at(free_address())
}

#[track_caller]
fn wait_until_issued(gateway: &Gateway, name: &str) {
    gateway.wait_for_domain(name, "Provisioning", "have the workload serve");
}

fn issued(options: Options) -> Gateway {
    let gateway = options.builtin_ca().start(manifests("api"));
    wait_until_issued(&gateway, "api");
    gateway
}

#[test]
fn without_a_domain_there_is_no_state_and_no_thread() {
    let gateway = Gateway::options().builtin_ca().start(site("shop", "shop.test", free_address()));
    assert!(!gateway.folder.path("state").exists());
    let mut threads = fs::read_dir(gateway.process.proc("task")).unwrap().flatten();
    assert!(
        !threads.any(|thread| fs::read(thread.path().join("comm")).is_ok_and(|name| name == b"domains\n"))
    );
}

#[test]
fn a_request_is_signed_only_for_exactly_the_host() {
    let folder = Folder::with(manifests("api"));
    let key = tls::new_key();
    let request =
        |folder: &Folder, hosts| folder.replace(&format!("{PAIR}/tls.csr"), tls::request(hosts, &key));
    request(&folder, &[HOST, "bank.test"]);
    let gateway = Gateway::options().builtin_ca().start_in(folder);
    gateway.wait_for_domain("api", "Failed", "bank.test");
    assert_eq!(gateway.certificate("api"), "");

    request(&gateway.folder, &[HOST]);
    wait_until_issued(&gateway, "api");
    assert!(!gateway.pair_folder("api").join("tls.key").exists());
    gateway.folder.write(&format!("{PAIR}/tls.key"), key.serialize_pem());
    assert_pair_matches(&gateway.pair_folder("api"));
}

#[test]
fn a_key_that_the_workload_writes_over_the_gateways_is_kept() {
    let gateway = issued(Gateway::options());
    let key = tls::new_key();
    let first = gateway.certificate("api");
    gateway.folder.write(&format!("{PAIR}/tls.key"), key.serialize_pem());
    gateway.folder.replace(&format!("{PAIR}/tls.csr"), tls::request(&[HOST], &key));

    wait_until("the request to be signed", || gateway.certificate("api") != first);
    // A write that is under way ends before the gateway does.
    let mut gateway = gateway;
    gateway.process.signal(Signal::TERM);
    gateway.process.wait();
    assert_pair_matches(&gateway.pair_folder("api"));
}

#[test]
fn a_damaged_pair_is_reported_and_left_until_it_is_removed() {
    let gateway = issued(Gateway::options());
    gateway.folder.write(&format!("{PAIR}/tls.crt"), "torn");
    gateway.wait_for_domain("api", "Failed", "is damaged");
    assert_eq!(gateway.certificate("api"), "torn");

    gateway.folder.remove(&format!("{PAIR}/tls.crt"));
    wait_until_issued(&gateway, "api");
    assert_pair_matches(&gateway.pair_folder("api"));
}

#[test]
fn a_damaged_ca_is_never_replaced() {
    let gateway = issued(Gateway::options());
    let read = |name| fs::read_to_string(gateway.folder.path(name)).unwrap();
    let root = read("state/ca/ca.crt");
    let key = read("state/ca/ca.key");
    let first = gateway.certificate("api");

    gateway.folder.remove("state/ca/ca.key");
    gateway.reload(yaml![manifests("api"), manifests("new")]);
    gateway.wait_for_domain("new", "Failed", "ca.key is missing");
    gateway.wait_for_domain("api", "Provisioning", "can't be renewed");
    gateway.folder.write("state/ca/ca.key", "torn");
    gateway
        .folder
        .snigate(&["identity", "dev/a", "--state-dir", "state", "--out", "a"])
        .exits(1)
        .says("damaged");
    assert_eq!(read("state/ca/ca.key"), "torn");

    gateway.folder.write("state/ca/ca.key", key);
    wait_until_issued(&gateway, "new");
    assert_eq!((read("state/ca/ca.crt"), gateway.certificate("api")), (root, first));
}

#[test]
fn a_write_that_fails_is_reported_and_tried_again() {
    let folder = Folder::with(manifests("api"));
    // Unlike permissions, a folder in the way of the new link stops root too.
    folder.write(&format!("{PAIR}/..link/obstacle"), "");
    let gateway = Gateway::options().builtin_ca().start_in(folder);
    gateway.wait_for_domain("api", "Failed", "can't store the certificate");

    fs::remove_dir_all(gateway.pair_folder("api").join("..link")).unwrap();
    wait_until_issued(&gateway, "api");
}

#[test]
#[ignore = "needs a mount namespace"]
fn a_full_disk_is_reported_and_destroys_nothing() {
    if !is_isolated() {
        return;
    }
    let folder = Folder::with(manifests("api"));
    let state = folder.path("state");
    fs::create_dir(&state).unwrap();
    run(Command::new("mount").args(["-t", "tmpfs", "-o", "size=256k", "tmpfs"]).arg(&state)).exits(0);
    let gateway = Gateway::options().builtin_ca().start_in(folder);
    wait_until_issued(&gateway, "api");
    let first = gateway.certificate("api");

    // The new key's certificate finds room for one of its files at most.
    gateway.folder.write("state/request", tls::request(&[HOST], &tls::new_key()));
    gateway.folder.write("state/page", "x");
    fs::write(state.join("filler"), noise(MIB)).unwrap_err();
    gateway.folder.remove("state/page");
    gateway.folder.rename("state/request", &format!("{PAIR}/tls.csr"));
    gateway.wait_for_domain("api", "Provisioning", "No space left on device");
    assert_eq!(gateway.certificate("api"), first);
    assert_pair_matches(&gateway.pair_folder("api"));

    gateway.folder.remove("state/filler");
    wait_until("a new certificate", || gateway.certificate("api") != first);
    run(Command::new("umount").arg("--lazy").arg(&state)).exits(0);
}

#[test]
fn a_folder_of_an_unknown_version_is_left_alone() {
    let folder = Folder::with(manifests("api"));
    folder.write("state/VERSION", "999\n");
    let gateway = Gateway::options().builtin_ca().start_in(folder);
    gateway.wait_for_domain("api", "Failed", "VERSION");
    assert_eq!(fs::read_dir(gateway.folder.path("state")).unwrap().count(), 1);
}

#[test]
fn keys_are_private_unless_a_group_is_named() {
    // Only root may give a file to a group that it isn't in.
    let group = if rustix::process::geteuid().is_root() { 4242 } else { rustix::process::getegid().as_raw() };
    let private = issued(Gateway::options());
    let shared = issued(Gateway::options().args(&["--key-group", &group.to_string()]));
    let file = |gateway: &Gateway, name: &str| fs::metadata(gateway.folder.path(name)).unwrap();
    let key = format!("{PAIR}/tls.key");

    assert_eq!(file(&private, &key).mode() & 0o777, 0o600);
    assert_eq!((file(&shared, &key).mode() & 0o777, file(&shared, &key).gid()), (0o640, group));
    assert_eq!(file(&shared, "state/ca/ca.key").mode() & 0o777, 0o600);
}

#[test]
fn the_hook_runs_until_it_succeeds_and_not_again_after_a_restart() {
    let folder = Folder::with(manifests("api"));
    folder.write("hook", "#!/bin/sh\ntest -e open && echo \"$1\" >> delivered\n");
    fs::set_permissions(folder.path("hook"), fs::Permissions::from_mode(0o755)).unwrap();
    let options = || Gateway::options().builtin_ca().args(&["--on-certificate", "./hook"]);
    let gateway = options().start_in(folder);
    gateway.wait_for_domain("api", "Provisioning", "`--on-certificate` ended with");

    gateway.folder.write("open", "");
    wait_until("the delivery", || gateway.pair_folder("api").join("delivered").exists());
    let gateway = options().start_in(gateway.kill());
    wait_until_issued(&gateway, "api");
    gateway.reload(yaml![manifests("api"), manifests("new")]);
    wait_until("the next delivery", || gateway.pair_folder("new").join("delivered").exists());

    let folders = ["api", "new"].map(|name| format!("{}\n", gateway.pair_folder(name).display()));
    assert_eq!(fs::read_to_string(gateway.folder.path("delivered")).unwrap(), folders.concat());
}

#[test]
fn an_upgrade_hands_over_the_lock_and_denies_no_enforced_connection() {
    let endpoint = free_address();
    let workload = plain_workload();
    let api = Domain::new("api", HOST).enforced().at(endpoint);
    let mut gateway = Gateway::options().builtin_ca().args(&["--pid-file", "pid"]).start(&api);
    let main = Main(gateway.folder.path("pid"));
    let root = gateway.builtin_root();
    let flags = ["--client-ca", root.to_str().unwrap(), "--allow", "*"];
    let _sidecar = Sidecar::start_at(endpoint, &gateway.pair_folder("api"), &workload, &flags);
    gateway.wait_for_domain("api", "Ready", "");
    let client = tls::verifying_client(&root, Some(&gateway.folder.path("state/identities/dev/api")));
    let first = gateway.certificate("api");
    let address = gateway.address;
    let mut held = tls::connect(address, HOST, &[], client.clone()).unwrap();
    let traffic =
        Traffic::repeat(move || assert_eq!(tls::fetch(address, HOST, client.clone()).unwrap(), "hello"));

    main.upgrade();
    gateway.wait_for_log("has taken over");
    traffic.finish();
    gateway.folder.replace(Folder::MAIN, yaml![api, manifests("new")]);
    wait_until("the new process to issue", || !gateway.certificate("new").is_empty());

    assert!(gateway.process.wait().success());
    assert_eq!(tls::get(&mut held).unwrap(), b"hello");
    assert_eq!(gateway.certificate("api"), first);
}

#[test]
fn a_start_with_a_key_group_shares_the_workloads_keys_that_are_stored() {
    let group = if rustix::process::geteuid().is_root() { 4242 } else { rustix::process::getegid().as_raw() };
    let gateway = issued(Gateway::options());
    let first = gateway.certificate("api");
    let folder = gateway.kill();
    folder.write("private", "");
    fs::set_permissions(folder.path("private"), fs::Permissions::from_mode(0o600)).unwrap();
    folder.link("state/certificates/dev/linked/tls.key", "../../../../private");

    let gateway = Gateway::options().builtin_ca().args(&["--key-group", &group.to_string()]).start_in(folder);
    let file = |name: &str| fs::metadata(gateway.folder.path(name)).unwrap();
    let key = file(&format!("{PAIR}/tls.key"));
    assert_eq!((key.mode() & 0o777, key.gid(), gateway.certificate("api")), (0o640, group, first));
    assert_eq!(["state/ca/ca.key", "private"].map(|name| file(name).mode() & 0o777), [0o600; 2]);
}

/// A folder whose state folder belongs to `nobody`, and the options that run a gateway there as that user.
fn owned_by_nobody(manifests: String) -> (Folder, Options) {
    let folder = Folder::with(manifests);
    fs::set_permissions(folder.path(""), fs::Permissions::from_mode(0o755)).unwrap();
    fs::create_dir(folder.path("state")).unwrap();
    std::os::unix::fs::chown(folder.path("state"), Some(NOBODY), Some(NOBODY)).unwrap();
    let options = Gateway::options().command(unprivileged(crate::machine::binary_for_nobody(&folder)));
    (folder, options)
}

#[test]
#[ignore = "needs root"]
fn what_root_makes_in_the_state_folder_belongs_to_its_owner() {
    let (folder, as_nobody) = owned_by_nobody(manifests("api"));
    for out in ["state/extra/a", "outside"] {
        folder.snigate(&["identity", "dev/a", "--state-dir", "state", "--out", out]).exits(0);
    }
    let gateway = Gateway::options().builtin_ca().start_in(folder);
    wait_until_issued(&gateway, "api");
    let folder = gateway.kill();

    let strangers =
        run(Command::new("find").arg(folder.path("state")).args(["!", "-uid", &NOBODY.to_string()]));
    assert_eq!(strangers.exits(0).stdout, "");
    assert_eq!(fs::metadata(folder.path("outside/tls.key")).unwrap().uid(), 0);
    folder.write(Folder::MAIN, manifests("new"));
    wait_until_issued(&as_nobody.builtin_ca().start_in(folder), "new");
}

#[test]
#[ignore = "needs root"]
fn a_key_group_that_we_are_not_in_is_reported_before_any_order() {
    let ((folder, as_nobody), server) = (owned_by_nobody(manifests("api")), Backend::manual());
    folder.write("ca.crt", tls::Authority::generate().pem());
    let gateway = as_nobody
        .stateful()
        .args(&["--acme-directory", &format!("https://{}/dir", server.address), "--acme-ca", "ca.crt"])
        .args(&["--acme-listen", &free_address().to_string(), "--key-group", "4242"])
        .start_in(folder);
    gateway.wait_for_log("isn't in the `--key-group`");
    gateway.wait_for_domain("api", "Failed", "add snigate's user to that group");
    server.assert_not_dialled();
}
