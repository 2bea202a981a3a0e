//! Doors for the benchmarks, the fuzz targets and the differential test. Nothing here is a promise.

use std::path::Path;
use std::sync::Arc;

pub use crate::address::{HostPort, ListenAddr, Target};
use crate::domain::{Settings, mapping};
pub use crate::duration::{format as format_duration, parse as parse_duration};
use crate::gateway::Table;
pub use crate::hello::{AlpnList, FirstFlight, Hello, HelloReader, Part};
pub use crate::hostname::{Hostname, NamePattern};
use crate::manifest::{self, ManifestFile, Options, Room};
pub use crate::model::Model;
pub use crate::route::Index;
use crate::telemetry::Stats;
use crate::upstream::Upstreams;

/// Loads one file's content: the model if it is valid, and the diagnostics as they are shown.
pub fn load(content: &[u8]) -> (Option<Model>, String) {
    let options = Options { listen: vec![ListenAddr::Every(8443)], scope: Vec::new() };
    let file = ManifestFile::read(Path::new("manifests.yaml").into(), content.to_vec(), &options, Room::ALL);
    let (mut model, linked) = manifest::link(&[&file], &options);
    let diagnostics = || file.diagnostics.iter().chain(&linked);
    let valid = !diagnostics().any(|diagnostic| diagnostic.is_error());
    if valid {
        mapping::apply(&mut model, &Settings::default());
    }
    (valid.then_some(model), diagnostics().map(ToString::to_string).collect())
}

/// Compiles a table as a reload does. The model's endpoints must be plain addresses without checks.
pub fn compile(model: Model) -> impl Sized {
    let runtime = tokio::runtime::Builder::new_current_thread().build().expect("a runtime without drivers");
    let stats = Arc::new(Stats::default());
    let pools = Upstreams::new(stats.clone(), Vec::new(), runtime.handle().clone()).update(&model);
    Table::default().succeeded_by(model, &pools, &stats, 1)
}
