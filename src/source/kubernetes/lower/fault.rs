//! Why a condition of an object's status is false.

/// Gateway API's reason, and a message.
pub type Fault = (&'static str, String);
