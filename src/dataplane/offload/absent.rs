//! Stands in for the kernel's side in a build without the feature `offload`.

use std::sync::Arc;

use socket2::Socket;

use super::quic::maps::QuicMaps;
use super::{OffloadError, OffloadSettings};
use crate::dataplane::handover::saved::SavedSide;
use crate::sys::flow::{SharedFlow, Tuple};

pub enum Kernel {}

impl Kernel {
    pub fn load(OffloadSettings { interfaces, .. }: &OffloadSettings) -> Result<Self, OffloadError> {
        Err(OffloadError {
            cause: format!("this build can't offload on {}", interfaces.join(", ")),
            help: "build it with `--features offload`, or use the image",
        })
    }

    pub fn flows(&self) -> &[SharedFlow] {
        match *self {}
    }

    pub fn quic_maps(&self) -> Arc<QuicMaps> {
        match *self {}
    }

    pub fn list(&self, _: Tuple, _: u32) -> bool {
        match *self {}
    }

    pub fn unlist(&self, _: Tuple) {
        match *self {}
    }

    pub fn match_terms(&self, _: &Socket, _: &Socket) {
        match *self {}
    }

    pub fn read_notices(&self, _: impl Fn(&[u32]) + Send + 'static) -> Result<(), OffloadError> {
        match *self {}
    }

    pub fn send(&self, _: &[u8], _: &SavedSide) {
        match *self {}
    }

    pub fn path_mtu(&self, _: &SavedSide) -> Option<u16> {
        match *self {}
    }

    pub fn remind_firewall(&self, _: &Socket) {
        match *self {}
    }

    pub fn wait_for_programs(&self) {
        match *self {}
    }
}
