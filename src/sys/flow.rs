//! The memory that offload's BPF programs share with the gateway. `dataplane/offload/bpf/flow.h` explains each field.

#![cfg_attr(not(feature = "offload"), allow(dead_code, reason = "only the kernel makes these"))]

use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

/// The remote address, the local one, and the two ports, all in the network's byte order.
pub type Tuple = [u32; 9];

#[repr(C)]
pub struct SharedSide {
    pub tuple: [AtomicU32; 9],
    pub is_listed: AtomicU32,
    pub ifindex: AtomicU32,
    pub seq_base: AtomicU32,
    pub ack_base: AtomicU32,
    pub clock_shift: AtomicU32,
    pub own_scale: AtomicU8,
    pub gateway_scale: AtomicU8,
    pub stuck_len: AtomicU16,
    pub resent: AtomicU32,
    pub window: AtomicU32,
    pub timestamp: AtomicU32,
    pub sent: AtomicU64,
    pub acked: AtomicU64,
    pub fin: AtomicU64,
    pub claimed: AtomicU64,
    pub heard_at: AtomicU64,
}

#[repr(C)]
pub struct SharedFlow {
    pub state: AtomicU32,
    pub expected: AtomicU32,
    pub first_to_close: AtomicU32,
    pub first_to_break: AtomicU32,
    pub moved_at: AtomicU64,
    pub is_noticed: AtomicU32,
    pub is_doubted: AtomicU32,
    /// The client's side, and the backend's.
    pub sides: [SharedSide; 2],
}
