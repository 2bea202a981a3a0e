//! Entry points for the benchmarks, the fuzz targets and the differential test. Nothing here is a promise.

use std::path::Path;
use std::sync::Arc;

use crate::controller::{History, LoadRefusal, LoadSettings, resolve};
use crate::domain::store::ClaimRecord;
use crate::manifest::Options;
pub use crate::model::duration::{format as format_duration, parse as parse_duration};
pub use crate::model::{HostPort, Hostname, Kind, ListenAddr, NamePattern, Routing as Model, Target};
pub use crate::protocol::http::Request;
pub use crate::protocol::quic::{QuicVersion, client_initial, read_flight};
pub use crate::protocol::{AlpnList, FirstFlight, Hello, HelloReader, Part};
pub use crate::route::Index;
use crate::route::Table;
use crate::source::files::{OnError, Reader};
use crate::telemetry::Stats;
use crate::upstream::Upstreams;

/// Loads one file's content: the routing if it is valid, and the diagnostics as they are shown.
pub fn load(content: &[u8]) -> (Option<Model>, String) {
    let manifests = Options { listen: vec![ListenAddr::Every(8443)], ..Options::default() };
    let settings =
        LoadSettings { manifests, on_error: OnError::Refuse, strict: false, platform_domain: None };
    let path = Path::new("manifests.yaml");
    let files = Reader::new(path, settings.manifests.clone(), settings.on_error)
        .inherit(vec![(path.into(), content.into())]);
    let (routing, diagnostics) =
        match resolve(Some(&files), |_| Ok(()), &ClaimRecord::default(), &History::default(), &settings) {
            Ok(resolved) => (Arc::into_inner(resolved.history.routing), resolved.diagnostics),
            Err(LoadRefusal(diagnostics)) => (None, diagnostics),
        };
    (routing, diagnostics.iter().map(ToString::to_string).collect())
}

/// Compiles a table as a reload does, with pools that have no endpoints.
pub fn compile(routing: Model) -> impl Sized {
    let runtime = tokio::runtime::Builder::new_current_thread().build().expect("a runtime without drivers");
    let stats = Arc::new(Stats::default());
    let pools = Upstreams::new(stats.clone(), Vec::new(), runtime.handle().clone())
        .pools_for(&routing, Arc::default());
    Table::default().succeeded_by(Arc::new(routing), &pools, &stats, 1)
}
