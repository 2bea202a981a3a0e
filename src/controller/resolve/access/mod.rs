//! Who may reach a name. The rule is written once, over every way in, whatever its protocol, ingress or source.

mod closing;
mod narrowing;
mod side_doors;
mod ways;

pub use closing::{close_side_doors, close_ways_to_enforced_hosts};
pub use narrowing::narrowed_names;
pub use side_doors::{guarded_destinations, side_doors};
pub use ways::{ListedName, Shadow, Ways, has_guards, servers};
