//! The variables by which one version hands over to another.

use std::fs;
use std::io::Read;
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};

use serde_json::json;

use super::data;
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

#[test]
fn it_takes_over_from_the_release() {
    let (backend, address) = (Backend::named("shop"), free_address());
    // The file is broken on disk, so only the inherited text can serve the host.
    let folder = Folder::with("{");
    let served = json!([[folder.path(Folder::MAIN), site("shop", "shop.test", backend.address)]]);
    folder.write("served.json", served.to_string());
    let listener = TcpListener::bind(address).unwrap();
    listener.set_nonblocking(true).unwrap();
    let (mut ours, theirs) = UnixStream::pair().unwrap();
    ours.set_read_timeout(Some(PATIENCE)).unwrap();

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
        .stdin(OwnedFd::from(listener.try_clone().unwrap()))
        .stdout(OwnedFd::from(theirs))
        .spawn();
    let _successor = Successor(successor.unwrap());

    let ready = ours.read_exact(&mut [0]);
    assert!(ready.is_ok(), "{ready:?}\n{}", fs::read_to_string(folder.path("log")).unwrap());
    assert_eq!(Gateway::who_answers(address, &Hello::to("shop.test")), "shop");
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
