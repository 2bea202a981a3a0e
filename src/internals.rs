//! Entry points for the benchmarks, the fuzz targets and the property tests. Nothing here is a promise.

use std::path::Path;
use std::sync::Arc;

use crate::controller::{History, LoadRefusal, LoadSettings, resolve};
use crate::domain::store::ClaimRecord;
pub use crate::import::Format;
use crate::import::{Files, Options as ImportOptions};
use crate::manifest::Options;
pub use crate::model::duration::{format as format_duration, parse as parse_duration};
pub use crate::model::{AskedName, Effort, NameRegex, NameRegexSet};
pub use crate::model::{Condition, HostPort, Hostname, Kind, ListenAddr, ListenProtocol};
pub use crate::model::{NamePattern, Routing as Model, Target};
pub use crate::protocol::http::Request;
pub use crate::protocol::quic::{QuicVersion, client_initial, read_flight};
pub use crate::protocol::{AlpnList, FirstFlight, Hello, HelloReader, Part};
pub use crate::route::{Choice, Index, Table};
pub use crate::source::files::OnError;
use crate::source::files::{Reader, Snapshot};
use crate::telemetry::Stats;
use crate::upstream::Upstreams;

/// Loads a path again and again, as a gateway does.
pub struct Loader {
    reader: Reader,
    settings: LoadSettings,
    history: History,
}

impl Loader {
    pub fn new(path: &Path, on_error: OnError) -> Self {
        let manifests = Options { listen: vec![ListenAddr::Every(8443)], ..Options::default() };
        let reader = Reader::new(path, manifests.clone(), on_error);
        let settings = LoadSettings { manifests, on_error, strict: false, platform_domain: None };
        Self { reader, settings, history: History::default() }
    }

    /// The new routing, unless the files are refused.
    pub fn reload(&mut self) -> Option<Arc<Model>> {
        let files = self.reader.read();
        self.resolve(&files).0
    }

    fn resolve(&mut self, files: &Snapshot) -> (Option<Arc<Model>>, String) {
        let (routing, diagnostics) =
            match resolve(Some(files), |_| Ok(()), &ClaimRecord::default(), &self.history, &self.settings) {
                Ok(resolved) => {
                    self.history = resolved.history;
                    (Some(self.history.routing.clone()), resolved.diagnostics)
                }
                Err(LoadRefusal(diagnostics)) => (None, diagnostics),
            };
        (routing, diagnostics.iter().map(ToString::to_string).collect())
    }
}

/// Loads one file's content: the routing if it is valid, and the diagnostics as they are shown.
pub fn load(content: &[u8]) -> (Option<Model>, String) {
    let path = Path::new("manifests.yaml");
    let mut loader = Loader::new(path, OnError::Refuse);
    let files = loader.reader.inherit(vec![(path.into(), content.into())]);
    let (routing, diagnostics) = loader.resolve(&files);
    drop(loader);
    (routing.and_then(Arc::into_inner), diagnostics)
}

/// Imports one file's content, with `--partial` and without reading the disk: the manifests, and the report or the error.
pub fn import(content: &[u8], format: Option<Format>) -> (Option<String>, String) {
    let options = ImportOptions { format, is_partial: true, environment: &|_| None };
    let files = Files::holding(Path::new("proxy.conf"), content).map(Files::sealed);
    match files.and_then(|files| crate::import::import(files, &options)) {
        Ok(import) => (import.manifests, import.report.to_string()),
        Err(error) => (None, error.to_string()),
    }
}

/// Compiles a table as a reload does, with pools that have no endpoints.
pub fn compile(routing: impl Into<Arc<Model>>) -> Table {
    let runtime = tokio::runtime::Builder::new_current_thread().build().expect("a runtime without drivers");
    let routing = routing.into();
    let stats = Arc::new(Stats::default());
    let pools = Upstreams::new(stats.clone(), Vec::new(), runtime.handle().clone())
        .pools_for(&routing, Arc::default());
    Table::default().succeeded_by(routing, &pools, &stats, 1)
}
