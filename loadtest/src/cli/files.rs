//! `loadtest files`

use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::Result;

use super::common::{Subject, parse_time};
use crate::growth::Bench;
use crate::growth::files::{self, Plan};

#[derive(clap::Args)]
pub struct Files {
    #[command(flatten)]
    subject: Subject,

    /// How many files, each with one DeploymentConfig
    #[arg(long, value_name = "N", default_value = "10000")]
    files: NonZeroUsize,

    /// How many routes in each file
    #[arg(long, value_name = "N", default_value = "10")]
    routes_per_file: NonZeroUsize,

    /// How many times to change a route, and to move an endpoint and back
    #[arg(long, value_name = "N", default_value = "5")]
    samples: NonZeroUsize,

    /// How long to watch the gateway at rest
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = parse_time)]
    rest: Duration,

    /// The gateway's modes to measure
    #[arg(long, value_name = "MODE", value_delimiter = ',', default_value = "refuse,skip", value_parser = ["refuse", "skip"])]
    on_error: Vec<String>,
}

impl Files {
    pub fn run(self) -> Result<()> {
        let program = self.subject.snigate()?;
        let cores = self.subject.isolate(Some(&program))?;
        let bench = Bench { program, core: cores.proxy };
        let plan = Plan {
            files: self.files.get(),
            routes_per_file: self.routes_per_file.get(),
            samples: self.samples.get(),
            rest: self.rest,
        };
        for mode in &self.on_error {
            files::start_edit_and_rest(&bench, &plan, mode)?;
        }
        Ok(())
    }
}
