//! Statistics that hold up on a machine whose speed drifts. A series has one value a round.

use serde::Serialize;

/// A median, and the quartiles between which half of the rounds fell.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Spread {
    pub q1: f64,
    pub median: f64,
    pub q3: f64,
}

impl Spread {
    /// `None` if no value is a finite number.
    pub fn of(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut sorted: Vec<f64> = values.into_iter().filter(|value| value.is_finite()).collect();
        sorted.sort_unstable_by(f64::total_cmp);
        (!sorted.is_empty()).then(|| Self {
            q1: quantile(&sorted, 0.25),
            median: quantile(&sorted, 0.5),
            q3: quantile(&sorted, 0.75),
        })
    }

    /// Divides round by round, which cancels whatever slowed the whole round.
    pub fn of_ratios(series: &[f64], reference: &[f64]) -> Option<Self> {
        Self::of(series.iter().zip(reference).map(|(value, reference)| value / reference))
    }
}

/// Interpolates between the two nearest values of `sorted`, which must not be empty.
pub fn quantile(sorted: &[f64], fraction: f64) -> f64 {
    let rank = fraction * (sorted.len() - 1) as f64;
    let below = sorted[rank.floor() as usize];
    let above = sorted[rank.ceil() as usize];
    below + (above - below) * rank.fract()
}

/// Which series is lowest, judged against each round's total.
///
/// One series is picked for all rounds. The minimum of each round would be lower than any of
/// them really is, by as much as they are noisy.
pub fn lowest(all: &[&[f64]]) -> Option<usize> {
    let rounds = all.iter().map(|series| series.len()).min()?;
    let totals: Vec<f64> = (0..rounds).map(|round| all.iter().map(|series| series[round]).sum()).collect();
    let shares = all
        .iter()
        .enumerate()
        .filter_map(|(index, series)| Some((index, Spread::of_ratios(series, &totals)?.median)));
    shares.min_by(|a, b| a.1.total_cmp(&b.1)).map(|(index, _)| index)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quartiles_interpolate() {
        assert_eq!(Spread::of([4.0, 1.0, 3.0, 2.0]), Some(Spread { q1: 1.75, median: 2.5, q3: 3.25 }));
        assert_eq!(Spread::of([7.0]), Some(Spread { q1: 7.0, median: 7.0, q3: 7.0 }));
        assert_eq!(Spread::of([]), None);
    }

    #[test]
    fn ratios_cancel_drift_and_ignore_an_outlier() {
        let reference = [10.0, 20.0, 40.0, 10.0, 80.0];
        let series = [5.0, 10.0, 20.0, 900.0, 40.0];
        assert_eq!(Spread::of_ratios(&series, &reference), Some(Spread { q1: 0.5, median: 0.5, q3: 0.5 }));
    }

    #[test]
    fn there_is_no_ratio_to_zero() {
        assert_eq!(Spread::of_ratios(&[1.0, 0.0], &[0.0, 0.0]), None);
    }

    #[test]
    fn the_lowest_wins_most_rounds_even_with_a_higher_median() {
        let lucky_once = [11.0, 12.0, 33.0];
        let usually_lower = [10.0, 20.0, 30.0];
        assert_eq!(lowest(&[&lucky_once, &usually_lower]), Some(1));
        assert_eq!(lowest(&[]), None);
    }
}
