//! What this process was started with: by systemd's socket activation, or by an upgrade.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use socket2::{Socket, Type};

use super::channel::Channel;
use super::variables::{FILES_VARIABLE, READY_VARIABLE, SOCKETS_VARIABLE, ServedFiles};
use crate::dataplane::listen;
use crate::model::address::ListenAddr;
use crate::net::bind::{BindError, bind};
use crate::sys;

#[derive(Default)]
pub struct Inheritance {
    pub sockets: Vec<(ListenAddr, Socket)>,
    /// The UDP sockets.
    pub ports: Vec<(ListenAddr, Socket)>,
    pub files: ServedFiles,
    pub predecessor: Option<Channel>,
}

impl Inheritance {
    /// Must come before the process opens anything, which could take the number of a descriptor that was not passed.
    pub fn claim() -> io::Result<Self> {
        let numbers = |variable| -> BTreeSet<RawFd> {
            std::env::var(variable)
                .unwrap_or_default()
                .split(',')
                .filter_map(|number| number.parse().ok())
                .collect()
        };
        let ready = numbers(READY_VARIABLE).pop_first();
        if ready.is_some() {
            sys::own_socket::note_predecessor();
        }
        let fds =
            if ready.is_some() { numbers(SOCKETS_VARIABLE) } else { sd_notify::listen_fds()?.collect() };
        let adopt = |fd| {
            let socket = Socket::from(sys::adopt(fd)?);
            Ok((listen::address_of(&socket)?, socket))
        };
        let all: Vec<_> =
            fds.into_iter().filter(|fd| Some(*fd) != ready).map(adopt).collect::<io::Result<_>>()?;
        let (ports, sockets) =
            all.into_iter().partition(|(_, socket)| socket.r#type().is_ok_and(|kind| kind == Type::DGRAM));
        Ok(Self {
            sockets,
            ports,
            files: ready
                .and(numbers(FILES_VARIABLE).pop_first())
                .map(read_files)
                .transpose()?
                .unwrap_or_default(),
            predecessor: ready.map(sys::adopt).transpose()?.map(|fd| Channel(UnixStream::from(fd))),
        })
    }

    pub fn is_upgrade(&self) -> bool {
        self.predecessor.is_some()
    }

    /// The inherited socket of this address, or else a new one.
    pub fn take_or_bind(&mut self, addr: ListenAddr) -> Result<Socket, BindError> {
        match self.sockets.iter().position(|(inherited, _)| listen::is_socket_for(*inherited, addr)) {
            Some(at) => Ok(self.sockets.remove(at).1),
            None => bind(addr, false, |_| Ok(())).map_err(|error| BindError {
                addr,
                cause: listen::blame_overlap(error, addr, self.sockets.iter().map(|(held, _)| *held)),
            }),
        }
    }
}

fn read_files(fd: RawFd) -> io::Result<ServedFiles> {
    let pairs: Vec<(String, String)> =
        serde_json::from_reader(io::BufReader::new(File::from(sys::adopt(fd)?)))?;
    let bytes = |text: String| text.chars().map(|c| c as u8).collect::<Vec<_>>();
    Ok(pairs
        .into_iter()
        .map(|(path, content)| (PathBuf::from(OsString::from_vec(bytes(path))).into(), bytes(content).into()))
        .collect())
}
