//! The `process_*` metrics that Prometheus's own clients have.

/// These are written here because the recorder has no counter of fractions.
pub fn render() -> String {
    let found = metrics_process::collector::collect();
    let whole = |value: Option<u64>| value.map(|value| value as f64);
    let metrics = [
        ("cpu_seconds_total", "counter", "User and system CPU time.", found.cpu_seconds_total),
        ("open_fds", "gauge", "Open descriptors.", whole(found.open_fds)),
        ("max_fds", "gauge", "The limit on open descriptors.", whole(found.max_fds)),
        ("resident_memory_bytes", "gauge", "Resident memory.", whole(found.resident_memory_bytes)),
        ("virtual_memory_bytes", "gauge", "Virtual memory.", whole(found.virtual_memory_bytes)),
        (
            "start_time_seconds",
            "gauge",
            "When the process started, in Unix time.",
            whole(found.start_time_seconds),
        ),
        ("threads", "gauge", "Threads.", whole(found.threads)),
    ];
    let lines = |(name, kind, help, value): (&str, &str, &str, Option<f64>)| {
        Some(format!(
            "# HELP process_{name} {help}\n# TYPE process_{name} {kind}\nprocess_{name} {}\n",
            value?
        ))
    };
    metrics.into_iter().filter_map(lines).collect()
}
