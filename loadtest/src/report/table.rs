//! The report as text: one table a workload.

use std::fmt::{self, Display, Formatter};

use super::{Comparison, Participant, Report, Score, Section, quantity};
use crate::stats::Spread;

pub struct Table<'a>(pub &'a Report);

/// A heading, then one cell a contender.
type Column = Vec<String>;

impl Display for Table<'_> {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let report = self.0;
        writeln!(out, "{}", report.conditions())?;
        let versions = report.versions();
        if !versions.is_empty() {
            writeln!(out, "{versions}")?;
        }
        writeln!(
            out,
            "Medians over rounds. Ratios are taken within each round, with quartiles in brackets; lower is better."
        )?;
        for section in &report.workloads {
            let Section { workload, rounds, .. } = section;
            writeln!(out, "\n{}: {} ({rounds} rounds)", workload.name(), workload.description())?;
            write_section(out, section, &report.contenders)?;
        }
        Ok(())
    }
}

fn write_section(out: &mut Formatter<'_>, section: &Section, everyone: &[Participant]) -> fmt::Result {
    let measured =
        |one: &&Participant| section.figures.iter().any(|figure| figure.score(&one.name).is_some());
    let rows: Vec<_> = everyone.iter().filter(measured).collect();
    if rows.is_empty() {
        return writeln!(out, "  passed; its figures need a proxy that the load test started");
    }
    let names: Column = [String::new()].into_iter().chain(rows.iter().map(|row| row.name.clone())).collect();
    let columns: Vec<_> = section.figures.iter().flat_map(|figure| columns(figure, &rows)).collect();
    for (row, name) in names.iter().enumerate() {
        write!(out, "  {name:0$}", width(&names))?;
        for column in &columns {
            write!(out, "   {:>1$}", column[row], width(column))?;
        }
        writeln!(out)?;
    }
    Ok(())
}

/// The figure's own column, and one for each ratio that somebody has.
fn columns(comparison: &Comparison, rows: &[&Participant]) -> Vec<Column> {
    let column = |heading: String, cell: &dyn Fn(&Score) -> Option<String>| {
        let cells = rows.iter().map(|row| comparison.score(&row.name).and_then(cell));
        cells
            .clone()
            .any(|cell| cell.is_some())
            .then(|| [heading].into_iter().chain(cells.map(|cell| cell.unwrap_or("-".into()))).collect())
    };
    let figure = comparison.figure;
    let best_peer = comparison.best_peer.as_deref().unwrap_or_default();
    let mut baselines: Vec<_> = rows.iter().filter_map(|row| row.baseline.as_deref()).collect();
    baselines.dedup();
    [
        column(figure.label.into(), &|score| Some(quantity(score.value.median, figure.unit))),
        column(format!("vs {best_peer}"), &|score| {
            if score.contender == best_peer {
                Some("best peer".into())
            } else {
                score.to_best_peer.map(ratio)
            }
        }),
        column(format!("vs {}", baselines.join(", ")), &|score| score.to_baseline.map(ratio)),
    ]
    .into_iter()
    .flatten()
    .collect()
}

fn ratio(Spread { q1, median, q3 }: Spread) -> String {
    format!("{median:.2} [{q1:.2} {q3:.2}]")
}

fn width(column: &Column) -> usize {
    column.iter().map(|cell| cell.chars().count()).max().unwrap_or(0)
}
