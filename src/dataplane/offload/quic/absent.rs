//! Stands in for the maps in a build without the feature `offload`.

use crate::sys::flow::Tuple;
use crate::sys::quic_flow::{QuicEntry, SharedQuicFlow};

pub enum QuicMaps {}

impl QuicMaps {
    pub fn flows(&self) -> &[SharedQuicFlow] {
        match *self {}
    }

    pub fn find(&self, _: Tuple) -> Option<QuicEntry> {
        match *self {}
    }

    pub fn list(&self, _: Tuple, _: QuicEntry) -> bool {
        match *self {}
    }

    pub fn replace(&self, _: Tuple, _: QuicEntry) -> bool {
        match *self {}
    }

    pub fn unlist(&self, _: Tuple) {
        match *self {}
    }
}
