//! The report as an SVG: one panel of bars for each ranked figure.

use std::fmt::{self, Display, Formatter};

use super::{Comparison, Report, Score, Section, quantity};
use crate::contender::Role;
use crate::stats::Spread;

const MARGIN: usize = 24;
const HEADER: usize = 100;
const PANEL_WIDTH: usize = 460;
const PANEL_TITLE: usize = 14;
const PANEL_GAP: usize = 34;
const ROW: usize = 21;
const NAME_WIDTH: usize = 112;
const BAR_WIDTH: f64 = 200.0;

pub struct Chart<'a>(pub &'a Report);

impl Display for Chart<'_> {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let report = self.0;
        let panels: Vec<_> = report
            .workloads
            .iter()
            .flat_map(|section| section.figures.iter().map(move |figure| (section, figure)))
            .filter(|(_, comparison)| comparison.figure.ranked)
            .collect();
        let rows = panels.iter().map(|(_, comparison)| comparison.scores.len()).max();
        let panel_height = PANEL_TITLE + rows.unwrap_or(0) * ROW + PANEL_GAP;
        let width = 2 * MARGIN + 2 * PANEL_WIDTH;
        let height = HEADER + panels.len().div_ceil(2) * panel_height;

        // Its own background keeps it readable on a dark page.
        writeln!(
            out,
            r##"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" font-family="system-ui, sans-serif" font-size="12" fill="#1f2933">
<rect width="100%" height="100%" fill="#fff"/>
<text x="{MARGIN}" y="30" font-size="16" font-weight="600">Shorter is better: medians, with quartiles as whiskers</text>
<text x="{MARGIN}" y="50" fill="#616e7c">{}</text>
<text x="{MARGIN}" y="67" fill="#616e7c">{}</text>"##,
            escape(&report.conditions()),
            escape(&report.versions()),
        )?;
        for (index, (section, comparison)) in panels.into_iter().enumerate() {
            let x = MARGIN + index % 2 * PANEL_WIDTH;
            let y = HEADER + index / 2 * panel_height;
            writeln!(out, r#"<g transform="translate({x} {y})">"#)?;
            write_panel(out, section, comparison)?;
            writeln!(out, "</g>")?;
        }
        writeln!(out, "</svg>")
    }
}

fn write_panel(out: &mut Formatter<'_>, section: &Section, comparison: &Comparison) -> fmt::Result {
    let reference = match &comparison.best_peer {
        Some(peer) => format!(" (ratio to {})", escape(peer)),
        None => String::new(),
    };
    writeln!(
        out,
        r##"<text y="4" font-size="13" font-weight="600">{}: {}<tspan font-weight="400" fill="#616e7c">{reference}</tspan></text>"##,
        section.workload.name(),
        comparison.figure.label,
    )?;
    let longest = comparison.scores.iter().map(|score| score.value.q3).fold(f64::EPSILON, f64::max);
    for (row, score) in comparison.scores.iter().enumerate() {
        writeln!(out, r#"<g transform="translate({NAME_WIDTH} {})">"#, PANEL_TITLE + row * ROW)?;
        write_bar(out, score, comparison.figure.unit, BAR_WIDTH / longest)?;
        writeln!(out, "</g>")?;
    }
    Ok(())
}

fn write_bar(out: &mut Formatter<'_>, score: &Score, unit: &str, scale: f64) -> fmt::Result {
    let Spread { q1, median, q3 } = score.value;
    let [low, length, high] = [q1, median, q3].map(|value| (value * scale).max(0.0));
    let (colour, weight) = match score.role {
        Role::Subject => ("#2f80ed", 600),
        Role::Peer => ("#9aa5b1", 400),
        Role::Limit | Role::Direct => ("#dde2e8", 400),
    };
    let ratio = score.to_best_peer.or(score.to_baseline);
    let ratio = ratio.map(|ratio| format!(" · {:.2}×", ratio.median)).unwrap_or_default();
    writeln!(
        out,
        r##"<text x="-8" y="12" text-anchor="end" font-weight="{weight}">{}</text>
<rect width="{length:.1}" height="16" rx="2" fill="{colour}"/>
<path d="M{low:.1} 5v6m0-3H{high:.1}m0-3v6" fill="none" stroke="#1f2933"/>
<text x="{:.1}" y="12" font-weight="{weight}">{}{ratio}</text>"##,
        escape(&score.contender),
        high + 6.0,
        quantity(median, unit),
    )
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;")
}
