//! Domains on a machine whose date is wrong, or is set.

use std::process::Command;

use crate::harness::*;

const DAY: i64 = 86_400;
/// Adds to the date the seconds that the link `$DATE_OFFSET` names.
const SHIM: &str = r#"
#define _GNU_SOURCE
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
int clock_gettime(clockid_t clock, struct timespec *time) {
    char offset[32] = {0};
    int result = syscall(SYS_clock_gettime, clock, time);
    if (clock == CLOCK_REALTIME && readlink(getenv("DATE_OFFSET"), offset, sizeof offset - 1) > 0)
        time->tv_sec += atol(offset);
    return result;
}
"#;

/// A date that only the processes under test see.
struct Date(Folder);

impl Date {
    fn ahead_by(seconds: i64) -> Self {
        let date = Self(Folder::empty());
        date.0.write("shim.c", SHIM);
        let mut compile = Command::new("cc");
        run(compile.current_dir(date.0.path("")).args(["-shared", "-fPIC", "-o", "shim.so", "shim.c"]))
            .exits(0);
        date.set(seconds);
        date
    }

    fn set(&self, seconds_ahead: i64) {
        self.0.link("offset", &seconds_ahead.to_string());
    }

    fn options(&self) -> Options {
        let mut command = snigate();
        command.env("LD_PRELOAD", self.0.path("shim.so")).env("DATE_OFFSET", self.0.path("offset"));
        Gateway::options().command(command)
    }
}

fn api() -> Domain {
    Domain::new("api", "api.test")
}

#[test]
fn a_date_that_goes_back_puts_off_no_probe() {
    let date = Date::ahead_by(0);
    let endpoint = free_address();
    let workload = plain_workload();
    let gateway = date.options().builtin_ca().start(api().at(endpoint));
    gateway.wait_for_domain("api", "Provisioning", "no TLS handshake");

    // Within the minute that certificates are dated back by, and longer than the test waits.
    date.set(-50);
    let _sidecar = Sidecar::start_at(endpoint, &gateway.pair_folder("api"), &workload, &[]);
    gateway.wait_for_domain("api", "Ready", "");
}

#[test]
fn a_date_that_goes_back_puts_off_no_order() {
    let date = Date::ahead_by(DAY);
    let server = Backend::manual();
    let options = || {
        let directory = format!("https://{}/dir", server.address);
        let options =
            date.options().stateful().args(&["--acme-directory", &directory, "--acme-ca", "ca.crt"]);
        options.args(&["--acme-listen", &free_address().to_string()])
    };
    let folder = Folder::with(api().at(free_address()));
    folder.write("ca.crt", tls::Authority::generate().pem());
    let gateway = options().start_in(folder);
    drop(server.accept());
    gateway.wait_for_domain("api", "Failed", "the next try");

    // Once while no gateway runs, and once while one waits.
    let folder = gateway.kill();
    date.set(0);
    let gateway = options().start_in(folder);
    gateway.wait_for_domain("api", "Failed", "the next try");
    date.set(-DAY);
    server.accept();
}

#[test]
fn a_certificate_from_the_future_is_replaced_and_not_ready_while_it_is_served() {
    let date = Date::ahead_by(DAY);
    let endpoint = free_address();
    let workload = plain_workload();
    let folder = Folder::with(api().at(endpoint));
    folder.snigate(&["identity", "dev/a", "--state-dir", "state", "--out", "a"]).exits(0);
    let gateway = date.options().builtin_ca().start_in(folder);
    gateway.wait_for_domain("api", "Provisioning", "have the workload serve");
    for name in ["tls.crt", "tls.key"] {
        gateway
            .folder
            .write(&format!("copy/{name}"), std::fs::read(gateway.pair_folder("api").join(name)).unwrap());
    }
    gateway.folder.link("served", "copy");
    let _sidecar = Sidecar::start_at(endpoint, &gateway.folder.path("served"), &workload, &[]);

    let gateway = Gateway::options().builtin_ca().start_in(gateway.kill());
    gateway.wait_for_domain("api", "Failed", "serves a certificate that is not valid before");
    gateway.folder.link("served", "state/certificates/dev/api");
    gateway.wait_for_domain("api", "Ready", "");
    let client = tls::verifying_client(&gateway.builtin_root(), None);
    assert_eq!(tls::fetch(gateway.address, "api.test", client).unwrap(), "hello");
}

#[test]
fn a_ca_from_the_future_fails_its_domains_and_says_why() {
    let date = Date::ahead_by(DAY);
    let gateway = date.options().builtin_ca().start(api().at(free_address()));
    gateway.wait_for_domain("api", "Provisioning", "have the workload serve");
    let first = gateway.certificate("api");

    date.set(0);
    let status = gateway.wait_for_domain("api", "Failed", "made while the date was ahead");
    assert_eq!((status["certIssued"].as_bool(), gateway.certificate("api")), (Some(false), first));
    let identity = gateway.folder.snigate(&["identity", "dev/a", "--state-dir", "state", "--out", "a"]);
    identity.exits(1).says("is not valid before");
}
