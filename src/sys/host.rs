//! The names of this machine and of its network interfaces.

use std::ffi::{CStr, CString};
use std::io;

/// Empty if it can't be had.
pub fn name() -> String {
    let mut name = [0u8; 256];
    // SAFETY: it writes no more than the length that it is given, which leaves the last NUL in place.
    unsafe { libc::gethostname(name.as_mut_ptr().cast(), name.len() - 1) };
    CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned()
}

/// The scope id that the zone of an IPv6 address stands for: a number, or an interface's name.
pub fn interface_index(zone: &str) -> io::Result<u32> {
    if let Ok(index) = zone.parse() {
        return Ok(index);
    }
    let name = CString::new(zone)?;
    // SAFETY: it only reads the string, which ends in a NUL and outlives the call.
    match unsafe { libc::if_nametoindex(name.as_ptr()) } {
        0 => Err(io::Error::last_os_error()),
        index => Ok(index),
    }
}
