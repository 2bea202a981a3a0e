//! The files by which commands find the process that serves. In an upgrade, they pass to the new one.

use std::path::PathBuf;
use std::sync::Arc;

use super::flags::RunFlags;
use super::output::{CommandResult, OrCant};
use crate::admin::ControlSocket;
use crate::controller::Gateway;
use crate::sys::pid_file::PidFile;

/// Dropping it removes those of the files that are still this process's.
pub struct Presence {
    pid_file: Option<PidFile>,
    control: Option<ControlSocket>,
}

impl Presence {
    /// Finds out whether the files can be made, and changes nothing.
    pub fn prepare(flags: &RunFlags, is_upgrade: bool) -> CommandResult<Self> {
        let pid_file = flags.pid_file.as_deref().map(PidFile::prepare);
        let prepare = |path: PathBuf| {
            ControlSocket::prepare(&path, is_upgrade).or_cant(&format!("open the control socket {path:?}"))
        };
        Ok(Self {
            pid_file: pid_file.transpose().or_cant("write the pid file")?,
            control: flags.control.path().map(prepare).transpose()?,
        })
    }

    /// Makes the files this process's, whoever has them.
    pub fn publish(&mut self, gateway: &Arc<Gateway>) {
        if let Some(control) = &mut self.control {
            control.publish(gateway.clone());
        }
        if let Some(pid_file) = &self.pid_file {
            pid_file.publish();
        }
    }
}
