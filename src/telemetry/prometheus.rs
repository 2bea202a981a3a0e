//! Renders `/metrics`.
//!
//! Each scrape fills a recorder of its own from the workers' counters. A lasting recorder could
//! never drop the series of a removed route, and its registry would put a lock on their path.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::atomic::Ordering::Relaxed;

use metrics::{counter, describe_counter, describe_gauge, gauge};
use metrics_exporter_prometheus::PrometheusBuilder;
use metrics_exporter_prometheus::formatting::sanitize_label_value;

use super::labels::Outcome;
use super::stats::{CONNECT_BUCKETS, ConnectResult, Stats};

impl Stats {
    /// `more` may record further metrics with the `metrics` macros.
    pub fn render(&self, more: impl FnOnce()) -> String {
        self.prune();
        let recorder = PrometheusBuilder::new().build_recorder();
        let histogram = metrics::with_local_recorder(&recorder, || {
            self.record_configuration();
            self.record_connections();
            more();
            self.record_connects()
        });
        recorder.handle().render() + &histogram + &process_metrics()
    }

    fn record_configuration(&self) {
        describe_gauge!("snigate_build_info", "Always 1, with the version as a label.");
        gauge!("snigate_build_info", "version" => env!("CARGO_PKG_VERSION")).set(1);
        describe_counter!("snigate_config_reloads_total", "Reloads since the start, by result.");
        counter!("snigate_config_reloads_total", "result" => "ok").increment(self.reloads_ok.load(Relaxed));
        counter!("snigate_config_reloads_total", "result" => "error")
            .increment(self.reloads_failed.load(Relaxed));
        describe_counter!("snigate_upgrades_total", "Upgrades since the start, by result.");
        counter!("snigate_upgrades_total", "result" => "ok").increment(self.upgrades_ok.load(Relaxed));
        counter!("snigate_upgrades_total", "result" => "failed")
            .increment(self.upgrades_failed.load(Relaxed));
        describe_counter!("snigate_access_log_dropped_total", "Lines that the access log couldn't take.");
        counter!("snigate_access_log_dropped_total").increment(self.access_log_dropped.load(Relaxed));
        describe_gauge!("snigate_config_stale", "1 while what is on disk is refused.");
        gauge!("snigate_config_stale").set(u8::from(self.stale.load(Relaxed)));
    }

    fn record_connections(&self) {
        describe_gauge!("snigate_active_connections", "Connections now open.");
        for ingress in self.ingresses.collect(|_| true) {
            gauge!("snigate_active_connections", "ingress" => label(&ingress.name))
                .increment(ingress.active.load(Relaxed) as f64);
        }
        describe_counter!("snigate_connections_total", "Connections that have ended, by outcome.");
        describe_counter!("snigate_bytes_total", "Bytes relayed: in from the client, or out to it.");
        describe_gauge!("snigate_route_active_connections", "Connections now open, by route.");
        for stats in self.routes.collect(|route| route.counts().is_some()) {
            let Some(counts) = stats.counts() else { continue };
            let ingress = || label(&stats.ingress);
            let route = || label(&stats.route);
            for (outcome, count) in Outcome::ALL.into_iter().zip(&counts.outcomes) {
                if let count @ 1.. = count.load(Relaxed) {
                    counter!("snigate_connections_total", "ingress" => ingress(), "route" => route(), "outcome" => outcome.as_str())
                        .increment(count);
                }
            }
            if stats.route.is_empty() {
                continue;
            }
            gauge!("snigate_route_active_connections", "ingress" => ingress(), "route" => route())
                .increment(counts.active.load(Relaxed) as f64);
            for (direction, bytes) in ["in", "out"].into_iter().zip(&counts.bytes) {
                counter!("snigate_bytes_total", "ingress" => ingress(), "route" => route(), "direction" => direction)
                    .increment(bytes.load(Relaxed));
            }
        }
    }

    /// Gives the histogram as text, because the recorder takes only single samples, and these are in buckets already.
    fn record_connects(&self) -> String {
        const NAME: &str = "snigate_upstream_connect_seconds";
        describe_counter!(
            "snigate_upstream_connects_total",
            "Attempts to connect to an endpoint, by result."
        );
        let mut by_name = BTreeMap::new();
        for backend in self.backends.collect(|backend| backend.counts().is_some()) {
            let Some(counts) = backend.counts() else { continue };
            for (result, count) in ConnectResult::NAMES.into_iter().zip(&counts.results) {
                counter!("snigate_upstream_connects_total", "deployment_config" => label(&backend.name), "result" => result)
                    .increment(count.load(Relaxed));
            }
            let (buckets, micros) =
                by_name.entry(backend.name.clone()).or_insert(([0; CONNECT_BUCKETS.len() + 1], 0));
            for (sum, count) in buckets.iter_mut().zip(&counts.buckets) {
                *sum += count.load(Relaxed);
            }
            *micros += counts.total_micros.load(Relaxed);
        }
        let seconds = |micros: u64| micros as f64 / 1e6;
        let mut text = format!("# HELP {NAME} Time taken by successful connects.\n# TYPE {NAME} histogram\n");
        for (name, (buckets, micros)) in by_name {
            let labels = format!("deployment_config=\"{}\"", sanitize_label_value(&label(&name)));
            let bounds = CONNECT_BUCKETS.map(|micros| seconds(micros).to_string());
            let mut total = 0;
            for (bound, count) in bounds.iter().map(String::as_str).chain(["+Inf"]).zip(buckets) {
                total += count;
                let _ = writeln!(text, "{NAME}_bucket{{{labels},le=\"{bound}\"}} {total}");
            }
            let _ = writeln!(text, "{NAME}_sum{{{labels}}} {}", seconds(micros));
            let _ = writeln!(text, "{NAME}_count{{{labels}}} {total}");
        }
        text
    }
}

/// The exporter takes a backslash for the start of an escape, so a real one has to come as two.
pub fn label(text: &str) -> String {
    text.replace('\\', "\\\\")
}

/// The `process_*` metrics that Prometheus's own clients have. They are written here because the recorder has no counter of fractions.
fn process_metrics() -> String {
    let found = metrics_process::collector::collect();
    let lines = |name: &str, kind: &str, help: &str, value: f64| {
        format!("# HELP process_{name} {help}\n# TYPE process_{name} {kind}\nprocess_{name} {value}\n")
    };
    let cpu = |seconds| lines("cpu_seconds_total", "counter", "User and system CPU time.", seconds);
    let gauges = [
        ("open_fds", "Open descriptors.", found.open_fds),
        ("max_fds", "The limit on open descriptors.", found.max_fds),
        ("resident_memory_bytes", "Resident memory.", found.resident_memory_bytes),
        ("virtual_memory_bytes", "Virtual memory.", found.virtual_memory_bytes),
        ("start_time_seconds", "When the process started, in Unix time.", found.start_time_seconds),
        ("threads", "Threads.", found.threads),
    ];
    let gauges = gauges.map(|(name, help, value)| Some(lines(name, "gauge", help, value? as f64)));
    found.cpu_seconds_total.map(cpu).into_iter().chain(gauges.into_iter().flatten()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_stay_text_and_unused_routes_add_no_series() {
        let stats = Stats::default();
        let route = |label: &str| stats.route([&"in".into(), &label.into()], None);
        let _unused = route("unused");
        route("a\\\"b\n").add_outcome(Outcome::Reset);
        let text = stats.render(|| ());
        assert!(text.contains(r#"route="a\\\"b\n",outcome="reset"} 1"#), "{text}");
        assert!(!text.contains("unused"));
    }
}
