//! The flags of `run`, which `check` and `explain` accept too.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use clap::builder::BoolishValueParser;

use crate::address::{AddressError, ListenAddr};
use crate::duration;
use crate::manifest::{Options, ScopeFilter};
use crate::source::files::Loader;

pub const DEFAULT_ADMIN: &str = "127.0.0.1:9901";

#[derive(clap::Parser)]
pub struct RunFlags {
    /// A manifest file, or a folder of them
    #[arg(long, short, env = "SNIGATE_CONFIG", value_name = "PATH", default_value = "config")]
    pub config: PathBuf,

    /// Leave out manifests that set KEY to something else (repeatable)
    #[arg(long, env = "SNIGATE_SCOPE", value_name = "KEY=VALUE", value_delimiter = ',')]
    pub scope: Vec<ScopeFilter>,

    /// Where ingresses without `listen` accept connections; `:PORT` is every address (repeatable)
    #[arg(long, env = "SNIGATE_LISTEN", value_name = "ADDR", value_delimiter = ',', default_value = ":8443")]
    pub listen: Vec<ListenAddr>,

    /// Threads that relay connections [default: the usable cores]
    #[arg(long, env = "SNIGATE_WORKERS", value_name = "N")]
    pub workers: Option<NonZeroUsize>,

    /// The read-only address for metrics and probes
    #[arg(long, env = "SNIGATE_ADMIN", value_name = "ADDR|off", default_value = DEFAULT_ADMIN)]
    pub admin: AdminAddr,

    /// How long connections get to end after SIGTERM; `0s` waits for ever
    #[arg(long, env = "SNIGATE_DRAIN_TIMEOUT", value_name = "DURATION", default_value = "30s", value_parser = duration::parse)]
    pub drain_timeout: Duration,

    /// Copy bulk flows too, instead of using splice(2)
    #[arg(long, env = "SNIGATE_NO_SPLICE", value_parser = BoolishValueParser::new())]
    pub no_splice: bool,
}

impl RunFlags {
    pub fn loader(&self) -> Loader {
        Loader::new(self.config.clone(), Options { listen: self.listen.clone(), scope: self.scope.clone() })
    }
}

/// `None` for `off`.
#[derive(Clone, Copy)]
pub struct AdminAddr(pub Option<ListenAddr>);

impl FromStr for AdminAddr {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        (text != "off").then(|| text.parse()).transpose().map(Self)
    }
}
