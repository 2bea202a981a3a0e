//! How one version hands over to another: the variables, the messages, and what the old one leaves on disk.

mod binary;

use std::fs;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};

use serde_json::{Value, json};

use super::{data, fixture};
use crate::harness::*;

fn variable(role: &str) -> String {
    data::value("upgrade.yaml", &[])[role].as_str().unwrap().to_owned()
}

/// Killed when dropped. A [`Process`] can't be given descriptors.
struct Successor(Child);

impl Drop for Successor {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Starts the binary as an old process does, which has said `offer` if it has any. Gives the old process's end of the channel.
fn start_successor(folder: &Folder, address: SocketAddr, offer: Option<&Value>) -> (Successor, UnixStream) {
    let listener = TcpListener::bind(address).unwrap();
    listener.set_nonblocking(true).unwrap();
    let (mut ours, theirs) = UnixStream::pair().unwrap();
    ours.set_read_timeout(Some(PATIENCE)).unwrap();
    offer.into_iter().for_each(|offer| send(&mut ours, offer));

    // The shell moves the two sockets from its standard streams to the numbers in the variables.
    let script = r#"exec "$0" "$@" 5<&0 6>&1 7<served.json </dev/null >/dev/null 2>log"#;
    let successor = Command::new("/bin/sh")
        .args(["-c", script, BINARY, "run", "--admin", "off", "--on-error", "skip", "--workers", "1"])
        .args(["--state-dir", "state", "--config"])
        .arg(folder.path("config"))
        .current_dir(folder.path(""))
        .env_clear()
        .env("SNIGATE_LISTEN", address.to_string())
        .envs([(variable("sockets"), "5"), (variable("ready"), "6"), (variable("files"), "7")])
        .stdin(OwnedFd::from(listener))
        .stdout(OwnedFd::from(theirs))
        .spawn();
    (Successor(successor.unwrap()), ours)
}

fn send(channel: &mut UnixStream, message: &Value) {
    let body = message.to_string();
    channel.write_all(&[&(body.len() as u64).to_be_bytes(), body.as_bytes()].concat()).unwrap();
}

/// The first recorded message of this kind.
fn recorded(kind: &str) -> Value {
    let messages: Vec<Value> = serde_json::from_str(&data::text("upgrade-format-1.json", &[])).unwrap();
    messages.into_iter().find(|message| message == kind || message.get(kind).is_some()).expect(kind)
}

#[test]
fn it_takes_over_from_the_release() {
    let backend = Backend::named("shop");
    let address = free_address();
    // The file is broken on disk, so only the inherited text can serve the host.
    let folder = Folder::with("{");
    let served = json!([[folder.path(Folder::MAIN), site("shop", "shop.test", backend.address)]]);
    folder.write("served.json", served.to_string());
    let (_successor, mut channel) = start_successor(&folder, address, Some(&recorded("Offer")));

    for (ack, next) in [(1, Some("Answers")), (b'r', Some("State")), (b'a', Some("Commit")), (b'!', None)] {
        let mut byte = [0];
        let read = channel.read_exact(&mut byte).map(|()| byte[0]);
        assert_eq!(read.ok(), Some(ack), "{}", fs::read_to_string(folder.path("log")).unwrap());
        next.into_iter().for_each(|kind| send(&mut channel, &recorded(kind)));
    }
    assert_eq!(Gateway::who_answers(address, &Hello::to("shop.test")), "shop");
}

#[test]
fn without_a_format_in_common_it_takes_nothing_and_says_to_restart() {
    for offer in [None, Some(json!({"Offer": {"formats": [200]}}))] {
        let folder = Folder::with(site("shop", "shop.test", free_address()));
        folder.write("served.json", "[]");
        let (mut successor, mut channel) = start_successor(&folder, free_address(), offer.as_ref());
        assert_eq!(channel.read(&mut [0]).unwrap(), 0);
        assert_eq!(successor.0.wait().unwrap().code(), Some(1));
        let log = fs::read_to_string(folder.path("log")).unwrap();
        assert!(log.contains("no hand-over format in common, so restart"), "{log}");
    }
}

#[test]
fn it_takes_over_only_if_it_skips_no_file_that_the_release_serves() {
    let shop = site("shop", "shop.test", free_address());
    // The release only warns of a field that it doesn't know.
    let tenant = Manifest::deployment("tenant", [free_address()]).spec("colour", "red").to_string();
    let folder = Folder::with(&shop);
    folder.write("config/tenant.yaml", &tenant);
    let served = json!([[folder.path(Folder::MAIN), shop], [folder.path("config/tenant.yaml"), tenant]]);
    folder.write("served.json", served.to_string());

    let (mut successor, _channel) = start_successor(&folder, free_address(), Some(&recorded("Offer")));
    wait_until("the new process to give up", || successor.0.try_wait().unwrap().is_some());
    let log = fs::read_to_string(folder.path("log")).unwrap();
    assert!(log.contains("would leave it out") && log.contains("unknown field `colour`"), "{log}");
}

#[test]
fn it_hands_over_by_the_same_variables() {
    let gateway = Gateway::options()
        .args(&["--pid-file", "pid", "--on-error", "skip", "--log-format", "json"])
        .start(site("shop", "shop.test", free_address()));
    let main = Main(gateway.folder.path("pid"));
    main.upgrade();
    wait_until("the new process's id", || main.pid().is_some());
    let pid = main.pid().unwrap();

    let environment = fs::read(format!("/proc/{pid}/environ")).unwrap();
    let environment = String::from_utf8_lossy(&environment);
    for name in ["sockets", "ready", "files"].map(variable) {
        let value = environment.split('\0').find_map(|pair| pair.strip_prefix(&name)?.strip_prefix('='));
        assert!(
            value.expect(&name).split(',').all(|number| number.parse::<u32>().is_ok()),
            "{name}={value:?}"
        );
    }
    data::wait_for_log(&gateway.process, "upgrade", &[("pid", pid.to_string())]);
}

/// Writes the files of 0.2 over a state folder of 0.1.
fn add_state_of_0_2(folder: &Folder, directory: &str) {
    let listing = data::text("state-0.2.json", &[("directory", directory.to_owned())]);
    for entry in serde_json::from_str::<Vec<Value>>(&listing).unwrap() {
        let content = entry["content"].as_str().unwrap().replace("retryAt\":\"2026", "retryAt\":\"2999");
        folder.write(&format!("state/{}", entry["path"].as_str().unwrap()), content);
    }
}

#[test]
fn the_stored_record_says_which_hosts_are_enforced() {
    let backend = Backend::named("lax");
    let rules = ["api.test", "inner.dev.test"].map(|host| Rule::host(host).to("lax"));
    let route = Manifest::route("both", rules).meta("namespace", "dev");
    let folder = fixture::unpack();
    add_state_of_0_2(&folder, "https://acme.test/dir");
    folder.write(Folder::MAIN, yaml![route, Manifest::deployment("lax", [backend.address])]);
    folder.write("config/domains.yaml", "kind: [");
    let gateway = Gateway::options().stateful().args(&["--on-error", "skip"]).start_in(folder);
    assert_eq!(gateway.who_serves("api.test"), "lax");
    assert_eq!(gateway.who_serves("inner.dev.test"), "nobody");
}

#[test]
fn the_stored_last_try_ends_a_back_off_under_other_settings() {
    let acme = fixture::Acme::start();
    let [_, directory, ..] = acme.flags();
    let folder = acme.unpack(2999);
    add_state_of_0_2(&folder, directory);
    folder.write(Folder::MAIN, Domain::new("refused", "refused.test").at(free_address()));
    let listen = free_address().to_string();
    let _gateway =
        Gateway::options().stateful().args(&acme.flags()).args(&["--acme-listen", &listen]).start_in(folder);
    // Without `last-try.json`, this order would wait for the year 2999.
    drop(acme.orders.accept());
}
