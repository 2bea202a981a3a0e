//! A stall and a death of either process, at every step of an upgrade.
//!
//! The processes take turns, so the test leads them to a step by letting only one run at a time.

use std::fs;
use std::os::unix::net::UnixDatagram;
use std::thread;

use rustix::process::{Pid, kill_process};

use super::{HOST, Service};
use crate::harness::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Side {
    Old,
    New,
}

/// Each names the last thing that has happened.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum Step {
    Offer,
    Format,
    Answers,
    Ready,
    State,
    Received,
    Commit,
    /// The new process has the pid file and the control socket, and is about to tell the service manager.
    Announcing,
    Serving,
}

use Step::*;

const STEPS: [Step; 9] = [Offer, Format, Answers, Ready, State, Received, Commit, Announcing, Serving];

/// An upgrade whose processes are both stopped, with one connection open.
struct Paused {
    service: Service,
    backend: Backend,
    client: Peer,
    server: Peer,
    new: Main,
    /// The service manager's socket. While its queue is full, a process that writes to it waits.
    manager: UnixDatagram,
}

impl Paused {
    fn at(last: Step) -> Self {
        let backend = Backend::manual();
        let folder = Folder::with(site("shop", HOST, backend.address));
        folder.link("snigate", BINARY);
        let manager = UnixDatagram::bind(folder.path("notify")).unwrap();
        manager.set_nonblocking(true).unwrap();
        let mut command = std::process::Command::new(folder.path("snigate"));
        command.env("NOTIFY_SOCKET", folder.path("notify"));
        let args = ["--pid-file=pid", "--control=control", "--log-level=debug", "--access-log=log"];
        let new = Main(folder.path("new"));
        let main = Main(folder.path("pid"));
        let service =
            Service { main, gateway: Gateway::options().args(&args).command(command).start_in(folder) };
        wait_until("the first process to be ready", || manager.recv(&mut [0; 64]).is_ok());
        let (client, server) = service.gateway.link(HOST, &backend);
        server.deliver(b"before", &client);

        let paused = Self { service, backend, client, server, new, manager };
        paused.fill_managers_queue();
        paused.service.install(&format!(r#"echo $$ >new; kill -STOP $$; exec {BINARY} "$@""#));
        paused.service.main.signal(Signal::USR2);
        wait_until("the new process", || paused.new.pid().is_some());
        paused.wait_until_stopped(Side::New);
        paused.stop(Side::Old);
        for step in STEPS.into_iter().filter(|step| *step > Offer && *step <= last) {
            paused.take(step);
        }
        paused
    }

    fn take(&self, step: Step) {
        let side = if [Answers, State, Commit].contains(&step) { Side::Old } else { Side::New };
        self.signal(side, Signal::CONT);
        match step {
            Announcing => wait_for("the pid file", self.new.pid(), || self.service.main.pid()),
            Format => self.service.gateway.wait_for_log("hand-over: sent the format 2"),
            _ => {
                if step == Serving {
                    self.empty_managers_queue();
                }
                self.service.gateway.wait_for_log(&format!("hand-over: sent {step:?}"));
            }
        }
        self.stop(side);
    }

    /// Sends `signal` to `victim`, and lets the other process go on.
    fn strike(&self, victim: Side, signal: Signal) {
        self.signal(victim, signal);
        self.empty_managers_queue();
        self.signal(if victim == Side::Old { Side::New } else { Side::Old }, Signal::CONT);
    }

    fn fill_managers_queue(&self) {
        // One sender's buffer may fill before the queue does.
        let send = || {
            let sender = UnixDatagram::unbound().unwrap();
            sender.set_nonblocking(true).unwrap();
            sender.send_to(b"", self.service.gateway.folder.path("notify"))
        };
        while send().is_ok() {}
    }

    fn empty_managers_queue(&self) -> Vec<String> {
        let mut message = [0; 64];
        let next =
            || self.manager.recv(&mut message).ok().map(|len| message[..len].escape_ascii().to_string());
        std::iter::from_fn(next).collect()
    }

    fn pid(&self, side: Side) -> i32 {
        if side == Side::Old { self.service.gateway.process.id() as i32 } else { self.new.pid().unwrap() }
    }

    fn signal(&self, side: Side, signal: Signal) {
        kill_process(Pid::from_raw(self.pid(side)).unwrap(), signal).unwrap();
    }

    fn stop(&self, side: Side) {
        self.signal(side, Signal::STOP);
        self.wait_until_stopped(side);
    }

    fn wait_until_stopped(&self, side: Side) {
        wait_until("every thread to stop", || {
            let mut threads = fs::read_dir(format!("/proc/{}/task", self.pid(side))).unwrap().flatten();
            threads.all(|thread| {
                fs::read_to_string(thread.path().join("status"))
                    .is_ok_and(|status| status.contains("State:\tT"))
            })
        });
    }

    fn assert_connection_goes_on(&self) {
        self.client.deliver(b"up", &self.server);
        self.server.deliver(b"down", &self.client);
    }

    fn cut(&self) {
        let control = self.service.gateway.folder.path("control");
        let args = ["connections", "--cut", "--route=shop", "--control", &control.to_string_lossy()];
        self.service.gateway.ask(&args).exits(0);
    }

    fn link(&self) -> (Peer, Peer) {
        let (client, server) = self.service.gateway.link(HOST, &self.backend);
        server.deliver(b"later", &client);
        (client, server)
    }

    /// `side` serves, and is the one that the pid file, the control socket and the service manager lead to.
    fn assert_served_by(&self, side: Side) {
        let gateway = &self.service.gateway;
        let (client, _server) = self.link();
        let verdict = gateway.ask(&["wait", "--json"]);
        assert_eq!(verdict.exits(if side == Side::Old { 1 } else { 0 }).json()["pid"], self.pid(side));
        assert_eq!(self.service.main.pid(), Some(self.pid(side)));
        let mut main = String::new();
        wait_for("the service manager to hear", format!(r"MAINPID={}\nREADY=1\n", self.pid(side)), || {
            main = self
                .empty_managers_queue()
                .into_iter()
                .rfind(|said| said.starts_with("MAINPID"))
                .unwrap_or(main.clone());
            main.clone()
        });
        self.cut();
        client.expect_rest("", End::Reset);

        let names = fs::read_dir(gateway.folder.path("")).unwrap().map(|entry| entry.unwrap().file_name());
        assert_eq!(
            names.filter(|name| name.as_encoded_bytes().starts_with(b".")).count(),
            0,
            "a draft is left"
        );
    }
}

/// The steps run side by side, since a stall takes seconds to be noticed.
fn at_each(steps: &[Step], scenario: impl Fn(Step, Paused) + Sync) {
    thread::scope(|scope| {
        for &step in steps {
            let scenario = &scenario;
            let thread = thread::Builder::new().name(format!("{step:?}"));
            thread.spawn_scoped(scope, move || scenario(step, Paused::at(step))).unwrap();
        }
    });
}

#[test]
fn the_old_process_serves_on_if_the_new_one_dies() {
    at_each(&STEPS[..Serving as usize], |_, paused| {
        paused.strike(Side::New, Signal::KILL);
        paused.assert_connection_goes_on();
        paused.assert_served_by(Side::Old);
    });
}

#[test]
fn the_old_process_serves_on_if_the_new_one_stalls() {
    at_each(&STEPS, |step, mut paused| {
        paused.strike(Side::New, Signal::STOP);
        if step == Serving {
            // The new process is the gateway now, and loses nothing by standing still.
            assert!(paused.service.gateway.process.wait().success());
            paused.signal(Side::New, Signal::CONT);
            return paused.assert_connection_goes_on();
        }
        paused.assert_connection_goes_on();
        if step >= Ready {
            return paused.assert_served_by(Side::Old);
        }
        // No traffic waits for a process that is still loading, so that one is given time.
        let (client, _server) = paused.link();
        paused.cut();
        client.expect_rest("", End::Reset);
        paused.signal(Side::New, Signal::CONT);
        paused.assert_served_by(Side::New);
    });
}

#[test]
fn the_new_process_serves_if_the_old_one_dies() {
    at_each(&STEPS, |step, paused| {
        paused.strike(Side::Old, Signal::KILL);
        if step >= State {
            paused.assert_connection_goes_on();
        } else {
            paused.client.expect_hang_up();
        }
        paused.assert_served_by(Side::New);
    });
}

#[test]
fn the_new_process_serves_if_the_old_one_stalls() {
    at_each(&STEPS, |step, mut paused| {
        paused.strike(Side::Old, Signal::STOP);
        let early = paused.link();
        // An old process that still has connections is waited for, and any other is killed.
        let is_waited_for = step < State;
        if is_waited_for {
            wait_for("the pid file", paused.new.pid(), || paused.service.main.pid());
            paused.signal(Side::Old, Signal::CONT);
        }
        assert_eq!(paused.service.gateway.process.wait().success(), is_waited_for);
        paused.assert_connection_goes_on();
        early.0.deliver(b"still here", &early.1);
        paused.service.gateway.ask(&["wait"]).exits(0);
        let open = paused.service.gateway.json("/connections");
        assert_ne!(open["connections"][0]["id"], open["connections"][1]["id"]);
        paused.assert_served_by(Side::New);
    });
}

#[test]
fn a_stop_during_an_upgrade_is_a_drain_by_the_old_process() {
    at_each(&[Format, Answers, Ready], |_, mut paused| {
        // A service manager signals both.
        paused.signal(Side::New, Signal::TERM);
        paused.strike(Side::Old, Signal::TERM);
        // A signal that is heard only after the commit comes too late to prevent it.
        wait_until("the new process to hear", || {
            let log = paused.service.gateway.process.stderr();
            let status = fs::read_to_string(format!("/proc/{}/status", paused.pid(Side::New))).unwrap();
            log.contains("noted a signal to stop") || status.contains("State:\tZ")
        });
        paused.signal(Side::Old, Signal::CONT);
        paused.service.gateway.wait_for_log("draining");
        paused.assert_connection_goes_on();
        assert_eq!(paused.service.main.pid(), Some(paused.pid(Side::Old)));
        paused.client.fin();
        paused.server.fin();
        assert!(paused.service.gateway.process.wait().success());
    });
}
