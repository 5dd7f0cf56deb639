//! Summarises alternating runs.

use std::ops::Range;

/// Near and far cache-line times differ by at least this factor.
const PLACEMENT_RATIO: f64 = 2.0;
/// Fewer readings than this are outliers, not a placement.
const LEAST_READINGS: usize = 4;

/// The value below which `fraction` of `values` lie.
///
/// # Panics
/// If there are none.
pub fn quantile(values: impl IntoIterator<Item = f64>, fraction: f64) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    let position = fraction * (values.len() - 1) as f64;
    values[position.floor() as usize].midpoint(values[position.ceil() as usize])
}

/// Sorts cache-line times into named placements: two if they form two clusters, and otherwise one.
pub fn placements(crossings_ns: impl IntoIterator<Item = f64>) -> Vec<(&'static str, Range<f64>)> {
    let mut sorted: Vec<_> = crossings_ns.into_iter().collect();
    sorted.sort_by(f64::total_cmp);
    let logs: Vec<_> = sorted.iter().map(|ns| ns.ln()).collect();
    let mean = |logs: &[f64]| logs.iter().sum::<f64>() / logs.len() as f64;
    // Otsu's criterion, which a few readings between the clusters or far beyond them do not move.
    let separation =
        |cut: usize| (cut * (logs.len() - cut)) as f64 * (mean(&logs[cut..]) - mean(&logs[..cut])).powi(2);
    let median = |part: &[f64]| part[part.len() / 2];
    let cut = (1..logs.len()).max_by(|&a, &b| separation(a).total_cmp(&separation(b))).filter(|&cut| {
        let (near, far) = sorted.split_at(cut);
        near.len().min(far.len()) >= LEAST_READINGS && median(far) >= PLACEMENT_RATIO * median(near)
    });
    match cut.map(|cut| (sorted[cut - 1] * sorted[cut]).sqrt()) {
        Some(boundary) => vec![("near", 0.0..boundary), ("far", boundary..f64::INFINITY)],
        None => vec![("all", 0.0..f64::INFINITY)],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn around(ns: u32) -> impl Iterator<Item = f64> {
        (ns - 10..ns + 10).map(f64::from)
    }

    #[test]
    fn outliers_make_no_placement() {
        for outliers in [&[][..], &[20.0], &[240.0], &[90.0, 5000.0]] {
            assert_eq!(placements(around(50).chain(outliers.iter().copied())).len(), 1, "{outliers:?}");
        }
    }

    #[test]
    fn two_clusters_are_split_between_them_despite_strays() {
        let found = placements(around(50).chain(around(240)).chain([20.0, 90.0, 150.0, 900.0]));
        assert!(around(50).all(|ns| found[0].1.contains(&ns)), "{found:?}");
        assert!(around(240).all(|ns| found[1].1.contains(&ns)), "{found:?}");
    }
}
