//! Keeps the programs attached to the interfaces that are wanted, as those come and go.
//!
//! A TCX link ends with its descriptor, so nothing outlasts the process. Ours go last, after any other tc program.

use std::collections::HashMap;
use std::error::Error;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, Weak};

use aya::Ebpf;
use aya::programs::tc::{SchedClassifierLink, TcAttachOptions};
use aya::programs::{LinkOrder, SchedClassifier, TcAttachType};
use rustix::io::Errno;
use rustix::net::RecvFlags;

use super::settings::OffloadError;
use crate::model::text::Shown;
use crate::sys::offload::{self, Interface};
use crate::sys::task::locked;
use crate::telemetry::log::throttled;

const EVERY_INTERFACE: &str = "all";
/// Egress is first, since a flow can be switched only once its sockets' packets are seen.
const PROGRAMS: [(&str, TcAttachType); 2] =
    [("snigate_egress", TcAttachType::Egress), ("snigate_ingress", TcAttachType::Ingress)];

pub struct Hooks {
    wanted: Vec<String>,
    /// `None` once they are stopped.
    pub(super) attached: Mutex<Option<Attached>>,
}

pub(super) struct Attached {
    pub object: Ebpf,
    /// By the interface's index.
    links: HashMap<i32, Vec<SchedClassifierLink>>,
}

impl Hooks {
    pub fn load(object: &mut Ebpf) -> Result<(), Box<dyn Error>> {
        PROGRAMS.iter().try_for_each(|(name, _)| Ok(program(object, name)?.load()?))
    }

    pub fn new(object: Ebpf, wanted: Vec<String>) -> Arc<Self> {
        Arc::new(Self { wanted, attached: Mutex::new(Some(Attached { object, links: HashMap::new() })) })
    }

    /// `refused` explains an error of the kernel.
    pub fn start(
        self: &Arc<Self>,
        refused: fn(&str, &dyn Error) -> OffloadError,
    ) -> Result<(), OffloadError> {
        let changes =
            offload::interface_changes().map_err(|error| refused("watch the interfaces", &error))?;
        let interfaces = offload::interfaces().map_err(|error| refused("list the interfaces", &error))?;
        for name in self.wanted.iter().filter(|name| *name != EVERY_INTERFACE) {
            let cause = match interfaces.iter().find(|interface| interface.name == *name) {
                Some(interface) if interface.is_ethernet => continue,
                Some(_) => format!("offload works only on Ethernet, which the interface {name:?} isn't"),
                None => format!("there is no interface {name:?} to offload on"),
            };
            return Err(OffloadError {
                cause,
                help: "name one that `ip link` shows with `link/ether`, or say `all`",
            });
        }
        if !interfaces.iter().any(|interface| self.wants(interface)) && !self.wanted.is_empty() {
            tracing::warn!("there is no Ethernet interface yet, so nothing is offloaded");
        }
        if let Some((name, error)) = self.follow(&interfaces).pop() {
            return Err(refused(&format!("attach to {name:?}"), &*error));
        }
        let hooks = Arc::downgrade(self);
        let thread =
            std::thread::Builder::new().name("interfaces".into()).spawn(move || watch(&changes, &hooks));
        thread.map(drop).map_err(|error| refused("start a thread", &error))
    }

    pub fn stop(&self) {
        locked(&self.attached).take();
    }

    fn wants(&self, interface: &Interface) -> bool {
        interface.is_ethernet
            && self.wanted.iter().any(|name| name == EVERY_INTERFACE || *name == interface.name)
    }

    /// Gives the interfaces that it couldn't attach to. One that is renamed keeps its links, for its flows' sake.
    fn follow(&self, interfaces: &[Interface]) -> Vec<(String, Box<dyn Error>)> {
        let mut attached = locked(&self.attached);
        let mut failures = Vec::new();
        let Some(Attached { object, links }) = &mut *attached else { return failures };
        links.retain(|index, _| interfaces.iter().any(|interface| interface.index == *index));
        for Interface { name, index, .. } in interfaces.iter().filter(|interface| self.wants(interface)) {
            if links.contains_key(index) {
                continue;
            }
            match attach(object, name) {
                Ok(both) => {
                    tracing::info!(interface = %Shown(name), "offloading");
                    links.insert(*index, both);
                }
                Err(error) => failures.push((name.clone(), error)),
            }
        }
        failures
    }
}

fn watch(changes: &OwnedFd, hooks: &Weak<Hooks>) {
    // Messages that were lost to a full queue mean the same as any other.
    let read = |flags| {
        matches!(rustix::net::recv(changes, &mut [0; 1], flags), Ok(_) | Err(Errno::NOBUFS | Errno::INTR))
    };
    while read(RecvFlags::empty()) {
        while read(RecvFlags::DONTWAIT) {}
        let Some(hooks) = hooks.upgrade() else { return };
        match offload::interfaces() {
            Ok(interfaces) => {
                for (name, error) in hooks.follow(&interfaces) {
                    throttled!(warn, interface = %Shown(&name), %error, "can't offload on an interface");
                }
            }
            Err(error) => throttled!(warn, %error, "can't list the interfaces"),
        }
    }
}

fn attach(object: &mut Ebpf, interface: &str) -> Result<Vec<SchedClassifierLink>, Box<dyn Error>> {
    let link = |(name, direction)| {
        let program = program(object, name)?;
        let id = program.attach_with_options(
            interface,
            direction,
            TcAttachOptions::TcxOrder(LinkOrder::last()),
        )?;
        Ok(program.take_link(id)?)
    };
    PROGRAMS.into_iter().map(link).collect()
}

pub(super) fn program<'a>(
    object: &'a mut Ebpf,
    name: &str,
) -> Result<&'a mut SchedClassifier, Box<dyn Error>> {
    Ok(object.program_mut(name).ok_or("a program is missing")?.try_into()?)
}
