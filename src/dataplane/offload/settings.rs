//! What `--offload` asks for, and why it may not be had.

pub struct OffloadSettings {
    /// Names, or `all`.
    pub interfaces: Vec<String>,
    pub flows: u32,
}

pub struct OffloadError {
    pub cause: String,
    pub help: &'static str,
}
