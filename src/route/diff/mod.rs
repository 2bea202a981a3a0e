//! What changes from one configuration to another, as connections would meet it. No I/O.

mod landing;
mod names;
mod settings;
mod summary;
#[cfg(test)]
mod tests;
mod whole;

pub use self::summary::Summary;
pub use self::whole::Diff;
