//! Token times from cross-attention, by dynamic time warping.

use crate::softmax;

const MEDIAN_WIDTH: usize = 7;

/// Attention scores as [head, token, position].
pub struct Alignment {
    pub scores: Vec<Vec<Vec<f32>>>,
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

/// Works along the rows, which are contiguous.
fn standardise_columns(rows: &mut [Vec<f32>]) {
    let count = rows.len() as f32;
    let mut sums = vec![0.0; rows.first().map_or(0, Vec::len)];
    let mut squares = sums.clone();
    for row in rows.iter() {
        for (sum, value) in sums.iter_mut().zip(row) {
            *sum += value;
        }
    }
    for row in rows.iter_mut() {
        for ((value, sum), square) in row.iter_mut().zip(&sums).zip(&mut squares) {
            *value -= sum / count;
            *square += *value * *value;
        }
    }
    let deviations: Vec<_> = squares.iter().map(|square| (square / count).sqrt().max(1e-20)).collect();
    for row in rows {
        for (value, deviation) in row.iter_mut().zip(&deviations) {
            *value /= deviation;
        }
    }
}

/// A median filter with reflect padding at both ends of the row.
fn median_filter(row: &[f32]) -> Vec<f32> {
    let last = row.len() - 1;
    let reflected = |index: usize| row[last.saturating_sub(last.abs_diff(index.abs_diff(MEDIAN_WIDTH / 2)))];
    let padded: Vec<_> = (0..row.len() + MEDIAN_WIDTH - 1).map(reflected).collect();
    // Every window is bubble-sorted at once, as far as its middle, which vectorises. A reply waits for word times, and
    // selecting each median by itself would take most of their time.
    let mut ranks: [Vec<f32>; MEDIAN_WIDTH] = std::array::from_fn(|shift| padded[shift..][..row.len()].into());
    for sorted in 0..=MEDIAN_WIDTH / 2 {
        for index in 1..MEDIAN_WIDTH - sorted {
            let (lower, upper) = ranks.split_at_mut(index);
            for (low, high) in lower[index - 1].iter_mut().zip(&mut upper[0]) {
                let (a, b) = (*low, *high);
                *low = if a < b { a } else { b };
                *high = if a > b { a } else { b };
            }
        }
    }
    std::mem::take(&mut ranks[MEDIAN_WIDTH / 2])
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
    fn the_filter_gives_the_median_of_each_reflected_window() {
        // What scipy.ndimage.median_filter gives with size 7 and mode "mirror".
        let row = [3.0, 9.0, 1.0, 7.0, 7.0, 0.0, 4.0, 8.0, 2.0, 5.0];
        assert_eq!(median_filter(&row), [7.0, 7.0, 7.0, 4.0, 7.0, 4.0, 5.0, 4.0, 4.0, 4.0]);
    }

    #[test]
    fn each_token_starts_where_its_attention_does() {
        let row = |from, to| (0..60).map(|at| if (from..to).contains(&at) { 5.0 } else { 0.0 }).collect();
        let scores = vec![vec![row(0, 60), row(0, 10), row(10, 35), row(35, 50)]];
        assert_eq!(Alignment { scores }.starts(1, 50), [0, 10, 35]);
    }
}
