//! What offload's BPF programs share with the gateway for QUIC. `dataplane/offload/bpf/quic.h` explains each field.

#![cfg_attr(not(feature = "offload"), allow(dead_code, reason = "only the kernel makes and reads these"))]

use std::sync::atomic::{AtomicU32, AtomicU64};

/// How many connection ids an entry holds.
pub const QUIC_IDS: usize = 3;

#[repr(C)]
pub struct SharedQuicSide {
    pub bytes: AtomicU64,
    pub heard_at: AtomicU64,
    pub ifindex: AtomicU32,
    pub next_hop: [AtomicU32; 5],
    pub arrives_by: AtomicU32,
    pub is_probed: AtomicU32,
    pub tuple: [AtomicU32; 9],
}

#[repr(C)]
pub struct SharedQuicFlow {
    pub state: AtomicU32,
    /// The client's side, and the backend's.
    pub sides: [SharedQuicSide; 2],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct QuicEntry {
    pub socket: u64,
    pub headers: [[u8; 24]; QUIC_IDS],
    pub slot: u32,
    pub side: u16,
    pub id_len: u16,
}

// SAFETY: it holds only integers, with no padding between or after them, so any bytes are a value of it.
#[cfg(feature = "offload")]
unsafe impl aya::Pod for QuicEntry {}

// SAFETY: it holds only atomic integers.
#[cfg(feature = "offload")]
unsafe impl super::offload::Atomics for SharedQuicFlow {}
