//! One file, played by its own proxy and then by snigate.

use std::thread;

use super::client::{Observed, Outcome};
use super::probe::{Probe, Variety};
use super::proxy::Proxy;
use super::stage::Stage;
use super::verdict::{self, Import};
use super::{is_isolated, reach};
use crate::harness::{Folder, Gateway, Nameserver, Output};

const FAULTS_SHOWN: usize = 12;

pub struct Case {
    proxy: Proxy,
    /// With the words of a [`Stage`] for its addresses.
    template: String,
    variety: Variety,
}

impl Case {
    /// Clients, ALPN offers and paths are varied if the file mentions any.
    pub fn new(proxy: Proxy, template: &str) -> Self {
        let variety = Variety {
            clients: template.contains("127.20"),
            offers: template.contains("alpn"),
            paths: template.contains("acme-challenge"),
            ..Variety::default()
        };
        Self { proxy, template: template.to_owned(), variety }
    }

    /// Also sends names in mixed case. snigate always ignores case, so this is for files that do too.
    pub fn mixed_case(mut self, is_sent: bool) -> Self {
        self.variety.mixed_case = is_sent;
        self
    }

    /// Also connects and says nothing. This is for files with a short timeout.
    pub fn silence(mut self, is_sent: bool) -> Self {
        self.variety.silence = is_sent;
        self
    }

    /// For a written file that must import whole.
    pub fn imports_whole(self) {
        if !is_isolated() {
            return;
        }
        let mut play = self.begin("a written file");
        play.assert_every_backend_has_a_part();
        assert_eq!(play.import_and_compare(), Import::Whole, "the import left something behind");
    }

    /// For a written file that may be beyond the importer, which then has to say so and open nothing.
    pub fn opens_nothing(self) {
        if !is_isolated() {
            return;
        }
        let mut play = self.begin("a written file");
        play.assert_every_backend_has_a_part();
        play.import_and_compare();
    }

    /// Runs the source proxy, and keeps what it did.
    pub fn begin(self, title: &str) -> Play {
        let stage = Stage::set(self.proxy.file_name(), &self.template);
        let record = Record(format!("{:?}, {title}\n{}{}", self.proxy, stage.legend, stage.text));
        let probes = Probe::all(&stage.listeners, self.variety);
        let mut process = self.proxy.start(&stage);
        let source = Observed::of(&process, &probes);
        assert!(process.is_running(), "the proxy exited");
        assert!(!source.outcomes.contains(&Outcome::Cut), "the proxy cut a connection");
        let strays = Vec::from_iter(source.backends().into_iter().filter(|tag| tag.starts_with("never")));
        assert!(strays.is_empty(), "the proxy itself reached {strays:?}");
        Play { proxy: self.proxy, stage, probes, source, record }
    }
}

/// A case whose source proxy has had its turn.
pub struct Play {
    proxy: Proxy,
    pub stage: Stage,
    probes: Vec<Probe>,
    source: Observed,
    record: Record,
}

impl Play {
    pub fn import_and_compare(&mut self) -> Import {
        let (import, manifests) = self.import();
        let faults = self.faults(&manifests, import);
        let shown = faults[..faults.len().min(FAULTS_SHOWN)].join("\n");
        assert!(faults.is_empty(), "{} of {} probes differ:\n{shown}", faults.len(), self.probes.len());
        import
    }

    /// Runs snigate on `manifests`, and compares.
    pub fn faults(&self, manifests: &str, import: Import) -> Vec<String> {
        if import == Import::Partial && !manifests.contains("kind:") {
            return Vec::new();
        }
        let is_by_name = self.stage.nameserver.is_some();
        let folder =
            Folder::with(if is_by_name { reach::with_loopback(manifests) } else { manifests.into() });
        folder.check().exits(0);
        // The gateway's own nameserver knows no name, so only the resolver in the manifests can give one.
        let nameserver = is_by_name.then(Nameserver::start);
        let flag = nameserver.as_ref().map(|nameserver| format!("--nameserver={}", nameserver.address));
        let gateway = Gateway::options().workers(1).args(flag.as_deref().as_slice()).start_in(folder);
        verdict::faults(&self.probes, &self.source, &Observed::of(&gateway.process, &self.probes), import)
    }

    fn import(&mut self) -> (Import, String) {
        let whole = self.run_import(&[]);
        if whole.code == Some(0) {
            let has_http = !whole.stderr.contains("this HTTP server stays in the old proxy");
            return (if has_http { Import::Whole } else { Import::WithoutHttp }, whole.stdout);
        }
        assert!(whole.exits(1).stdout.is_empty(), "an import that failed printed manifests");
        let partial = self.run_import(&["--partial"]);
        partial.exits(1);
        (Import::Partial, partial.stdout)
    }

    fn run_import(&mut self, flags: &[&str]) -> Output {
        let args = [&["import", self.proxy.file_name()], flags].concat();
        let output = self.stage.folder.snigate(&args);
        let Output { code, stdout, stderr } = &output;
        self.record.0 += &format!("\n=== snigate {}: exit {code:?}\n{stdout}\n{stderr}", args.join(" "));
        output
    }

    /// A written file says by its tags what the source does, so a case can't pass by testing nothing.
    fn assert_every_backend_has_a_part(&self) {
        let reached = self.source.backends();
        let is_idle = |tag: &&String| !tag.starts_with("never") && !reached.contains(tag.as_str());
        let idle = Vec::from_iter(self.stage.mocks.keys().filter(is_idle));
        assert!(idle.is_empty(), "the proxy itself never reached {idle:?}");
    }
}

/// The seed, the files and their import, which are printed if the test fails for any reason.
struct Record(String);

impl Drop for Record {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("{}", self.0);
        }
    }
}
