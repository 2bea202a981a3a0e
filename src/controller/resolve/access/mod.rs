//! Who may reach a name. The rule is written once, over every way in, whatever its protocol, ingress or source.

mod side_doors;
mod ways;

pub use side_doors::{close_side_doors, close_ways_to_enforced_hosts, side_doors};
pub use ways::{Ways, has_guards, narrowed_names};
