//! Doors for the benchmarks, the fuzz targets and the differential test. Nothing here is a promise.

use std::path::Path;
use std::sync::Arc;

use crate::domain::{Settings, mapping};
use crate::manifest::{self, ManifestFile, Options, Room};
pub use crate::model::Model;
pub use crate::model::address::{HostPort, ListenAddr, Target};
pub use crate::model::duration::{format as format_duration, parse as parse_duration};
pub use crate::model::hostname::{Hostname, NamePattern};
pub use crate::protocol::{AlpnList, FirstFlight, Hello, HelloReader, Part};
pub use crate::route::Index;
use crate::route::Table;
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
