//! Token times from cross-attention, by dynamic time warping.

use crate::softmax;

const MEDIAN_WIDTH: usize = 7;

/// Attention scores as [head, token, position].
pub struct Alignment {
    pub(super) scores: Vec<Vec<Vec<f32>>>,
}

impl Alignment {
    /// For each token from `first` on, the median over the heads of the position that it attends to most.
    pub fn peaks(&self, first: usize, positions: usize) -> Vec<usize> {
        let peak = |row: &[f32]| (0..positions.min(row.len())).max_by(|&a, &b| row[a].total_cmp(&row[b])).unwrap_or(0);
        let median = |token: usize| {
            let mut peaks: Vec<_> = self.scores.iter().map(|head| peak(&head[token])).collect();
            *peaks.select_nth_unstable(self.scores.len() / 2).1
        };
        (first..self.scores.first().map_or(0, Vec::len)).map(median).collect()
    }

    /// The position at which each token from `first` on takes over the attention. Only the first `positions` hold
    /// audio. This is slow, so it should not run on the device thread.
    pub fn starts(self, first: usize, positions: usize) -> Vec<usize> {
        let mut fit: Vec<Vec<f32>> = Vec::new();
        for head in self.scores {
            let mut weights: Vec<_> = head.into_iter().skip(first).map(softmax).collect();
            weights.iter_mut().for_each(|row| row.truncate(positions.max(1)));
            standardise_columns(&mut weights);
            fit.resize(weights.len(), vec![0.0; weights.first().map_or(0, Vec::len)]);
            fit.iter_mut().zip(&weights).for_each(|(sums, row)| crate::add(sums, median_filter(row)));
        }
        warp(&fit)
    }
}

fn standardise_columns(rows: &mut [Vec<f32>]) {
    for column in 0..rows.first().map_or(0, Vec::len) {
        let mean = rows.iter().map(|row| row[column]).sum::<f32>() / rows.len() as f32;
        let variance = rows.iter().map(|row| (row[column] - mean).powi(2)).sum::<f32>() / rows.len() as f32;
        rows.iter_mut().for_each(|row| row[column] = (row[column] - mean) / variance.sqrt().max(1e-20));
    }
}

/// A median filter with reflect padding at both ends of the row.
fn median_filter(row: &[f32]) -> Vec<f32> {
    let last = row.len() - 1;
    let median = |centre: usize| {
        let mut window: [f32; MEDIAN_WIDTH] =
            std::array::from_fn(|i| row[last.saturating_sub(last.abs_diff((centre + i).abs_diff(MEDIAN_WIDTH / 2)))]);
        *window.select_nth_unstable_by(MEDIAN_WIDTH / 2, f32::total_cmp).1
    };
    (0..row.len()).map(median).collect()
}

/// The first column of each row on the monotonic path through `fit` that has the greatest sum.
fn warp(fit: &[Vec<f32>]) -> Vec<usize> {
    let columns = fit.first().map_or(0, Vec::len);
    let mut best = vec![vec![f32::NEG_INFINITY; columns + 1]; fit.len() + 1];
    best[0][0] = 0.0;
    for (row, values) in fit.iter().enumerate() {
        for (column, value) in values.iter().enumerate() {
            best[row + 1][column + 1] = value + best[row][column].max(best[row][column + 1]).max(best[row + 1][column]);
        }
    }
    let mut starts = vec![0; fit.len()];
    let mut row = fit.len();
    let mut column = columns;
    while row > 0 && column > 0 {
        starts[row - 1] = column - 1;
        let both = best[row - 1][column - 1];
        let up = best[row - 1][column];
        let left = best[row][column - 1];
        (row, column) = match () {
            () if both > up && both > left => (row - 1, column - 1),
            () if up > left => (row - 1, column),
            () => (row, column - 1),
        };
    }
    starts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_token_starts_where_its_attention_does() {
        let row = |from, to| (0..60).map(|at| if (from..to).contains(&at) { 5.0 } else { 0.0 }).collect();
        let scores = vec![vec![row(0, 60), row(0, 10), row(10, 35), row(35, 50)]];
        assert_eq!(Alignment { scores }.starts(1, 50), [0, 10, 35]);
    }
}
