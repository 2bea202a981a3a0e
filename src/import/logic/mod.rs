//! Decisions over a connection's name, ALPN offer and client, as ordered lists in which the first match wins.
//!
//! Every source chooses by nesting lookups and by joining conditions with "and", "or" and "not". [`Decision::then`]
//! does all of those, and its result is again one list, which is what a TlsRoute can say.

mod alpn;
mod condition;
mod decision;
mod pattern;
mod solver;
mod table;
mod text;

pub use self::alpn::ids_matching;
pub use self::condition::{Condition, Test};
pub use self::decision::{Case, Decision};
pub use self::pattern::{Pattern, Shape};
pub use self::solver::{Clients, Solver, ipv4_within, parse_clients};
pub use self::table::{Found, Key, Table};
pub use self::text::{Part, Text};
