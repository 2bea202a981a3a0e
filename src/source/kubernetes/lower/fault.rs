//! Why a condition of an object's status is false.

/// The condition's reason, and a message.
pub type StatusFault = (&'static str, String);

/// The reason of an object that only `--strict` refuses.
pub const STRICT: &str = "Strict";

pub fn strict_fault(warning: &str) -> StatusFault {
    (STRICT, format!("`--strict` refuses it for a warning: {warning}"))
}
