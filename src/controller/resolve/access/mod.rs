//! Who may reach a name. The rule is written once, over every way in, whatever its protocol, ingress or source.

mod closing;
mod side_doors;
mod ways;

pub use closing::{close_side_doors, close_ways_to_enforced_hosts};
pub use side_doors::{guarded_destinations, side_doors};
pub use ways::{Shadow, Ways, has_guards, narrowed_names};
