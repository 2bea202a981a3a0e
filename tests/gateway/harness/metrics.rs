//! A reader for Prometheus's text format.

/// One scrape.
pub struct Metrics(Vec<Sample>);

struct Sample {
    name: String,
    labels: Vec<(String, String)>,
    value: f64,
}

impl Metrics {
    pub fn parse(text: &str) -> Self {
        let samples = text
            .lines()
            .filter(|line| !line.is_empty() && !line.starts_with('#'))
            .map(|line| Sample::parse(line).unwrap_or_else(|| panic!("bad sample: {line}")));
        Self(samples.collect())
    }

    /// The sum of the series of `name` that have all of `labels`; 0 if there is none.
    pub fn sum(&self, name: &str, labels: &[(&str, &str)]) -> u64 {
        let samples = self.0.iter().filter(|sample| sample.is(name, labels));
        samples.map(|sample| sample.value).sum::<f64>() as u64
    }
}

impl Sample {
    /// Label values with a comma or a quote are not understood; no test configures one.
    fn parse(line: &str) -> Option<Self> {
        let (series, value) = line.rsplit_once(' ')?;
        let (name, labels) = series.split_once('{').unwrap_or((series, "}"));
        let labels = labels.strip_suffix('}')?.split_terminator(',').map(|pair| {
            let (key, value) = pair.split_once('=')?;
            Some((key.to_owned(), value.trim_matches('"').to_owned()))
        });
        Some(Self {
            name: name.to_owned(),
            labels: labels.collect::<Option<_>>()?,
            value: value.parse().ok()?,
        })
    }

    fn is(&self, name: &str, labels: &[(&str, &str)]) -> bool {
        let has = |&(key, value): &(&str, &str)| self.labels.iter().any(|own| own.0 == key && own.1 == value);
        self.name == name && labels.iter().all(has)
    }
}
