//! The YuNet face detector, on the calling thread. It gives boxes alone: its landmarks are never computed.
//!
//! Each layer is an iterator over rows of `[width, channels]`, so only the small maps of the neck are ever whole.

mod graph;

use anyhow::Result;
use graph::{Convolution, Convolutions};
use vivad_ops::{Depthwise, Pointwise};

/// The channels of the backbone's units, stage by stage. A stage after the first begins by halving the map.
const STAGES: [&[u64]; 5] = [&[16], &[16, 32, 32, 64], &[64, 64], &[64, 64], &[64, 64]];
const STEM_CHANNELS: u64 = 16;
const NECK_CHANNELS: u64 = 64;
/// The pixels in a cell of each level. The image is padded to a multiple of the last.
const STRIDES: [usize; 3] = [8, 16, 32];
/// A cell's outputs: its class, four numbers for its box, its objectness, and padding.
const HEAD_CHANNELS: usize = 16;
/// Of two boxes that overlap by more than this, the one with the lower score goes.
const MAX_OVERLAP: f32 = 0.3;

type Row = Vec<f32>;
type Rows<'a> = Box<dyn Iterator<Item = Row> + 'a>;

/// In pixels of the image. It may pass the edges.
#[derive(Clone, Copy, Debug)]
pub struct Face {
    pub x: f32,
    pub y: f32,
    pub width: f32,
    pub height: f32,
    pub score: f32,
}

impl Face {
    pub fn area(&self) -> f32 {
        self.width * self.height
    }

    /// Intersection over union.
    fn overlap(&self, other: &Self) -> f32 {
        let width = (self.x + self.width).min(other.x + other.width) - self.x.max(other.x);
        let height = (self.y + self.height).min(other.y + other.height) - self.y.max(other.y);
        let shared = width.max(0.0) * height.max(0.0);
        shared / (self.area() + other.area() - shared)
    }
}

struct Unit {
    pointwise: Pointwise,
    depthwise: Depthwise,
    /// 0 for a ReLU.
    floor: f32,
}

impl Unit {
    fn new([pointwise, depthwise]: [Convolution; 2], floor: f32) -> Self {
        Self {
            pointwise: Pointwise::new(&pointwise.weights, &pointwise.bias),
            depthwise: Depthwise::new(&depthwise.weights, &depthwise.bias),
            floor,
        }
    }

    fn forward<'a>(&'a self, rows: impl Iterator<Item = Row> + 'a) -> Rows<'a> {
        let mut rows = rows.map(|row| self.pointwise.apply(&row)).fuse();
        let mut window = [Row::new(), Row::new(), rows.next().unwrap_or_default()];
        Box::new(std::iter::from_fn(move || {
            window.rotate_left(1);
            window[2] = rows.next().unwrap_or_default();
            let [above, middle, below] = &window;
            (!middle.is_empty()).then(|| self.depthwise.apply([above, middle, below], self.floor))
        }))
    }
}

pub struct YuNet {
    stem: Pointwise,
    stages: Vec<Vec<Unit>>,
    /// The smallest map's comes first.
    neck: Vec<Unit>,
    /// One for each of `STRIDES`.
    heads: Vec<Unit>,
}

impl YuNet {
    /// `file` is `face_detection_yunet_2023mar.onnx`.
    pub fn load(file: &[u8]) -> Result<Self> {
        let mut convolutions = Convolutions::read(file)?;
        let stem = convolutions.take(STEM_CHANNELS, 3, 3)?;
        let mut separable =
            |inputs, outputs| anyhow::Ok([convolutions.take(outputs, inputs, 1)?, convolutions.take(outputs, 1, 3)?]);
        let mut inputs = STEM_CHANNELS;
        let mut stages = Vec::new();
        for stage in STAGES {
            let mut units = Vec::new();
            for &outputs in stage {
                units.push(Unit::new(separable(inputs, outputs)?, 0.0));
                inputs = outputs;
            }
            stages.push(units);
        }
        let mut neck = Vec::new();
        for _ in STRIDES {
            neck.push(Unit::new(separable(NECK_CHANNELS, NECK_CHANNELS)?, 0.0));
        }
        // A level's three heads read the same map, so they are joined into one unit.
        let mut heads: [[Convolution; 2]; 3] = Default::default();
        for outputs in [1, 4, 1] {
            for head in &mut heads {
                for (joined, part) in head.iter_mut().zip(separable(NECK_CHANNELS, outputs)?) {
                    joined.weights.extend(part.weights);
                    joined.bias.extend(part.bias);
                }
            }
        }
        let heads = heads.map(|head| Unit::new(head, f32::NEG_INFINITY)).into();
        Ok(Self { stem: Pointwise::new(&stem.weights, &stem.bias), stages, neck, heads })
    }

    /// The faces with at least this score, in an image of RGB bytes.
    pub fn detect(&self, rgb: &[u8], width: usize, least_score: f32) -> Vec<Face> {
        let mut rows = self.stem(rgb, width);
        let mut channels = STEM_CHANNELS;
        let mut levels = Vec::new();
        for (index, units) in self.stages.iter().enumerate() {
            if index > 0 {
                rows = max_pool(rows, channels as usize);
            }
            rows = units.iter().fold(rows, |rows, unit| unit.forward(rows));
            channels = STAGES[index][units.len() - 1];
            if index + STRIDES.len() >= STAGES.len() {
                let map: Vec<_> = rows.collect();
                levels.push(map.clone());
                rows = Box::new(map.into_iter());
            }
        }

        let mut faces = Vec::new();
        let mut smaller = Vec::new();
        for ((level, mut map), neck) in levels.into_iter().enumerate().rev().zip(&self.neck) {
            add_upsampled(&mut map, &smaller);
            smaller = neck.forward(map.into_iter()).collect();
            for (y, row) in self.heads[level].forward(smaller.iter().cloned()).enumerate() {
                let cells = row.chunks(HEAD_CHANNELS).enumerate().map(|(x, cell)| decode(cell, [x, y], STRIDES[level]));
                faces.extend(cells.filter(|face| face.score >= least_score));
            }
        }
        suppress_overlaps(faces)
    }

    /// A 3 by 3 convolution with a stride of 2, on BGR values from 0 to 255.
    fn stem<'a>(&'a self, rgb: &'a [u8], width: usize) -> Rows<'a> {
        let [columns, rows] = [width, rgb.len() / (3 * width)].map(|side| side.next_multiple_of(STRIDES[2]) / 2);
        Box::new((0..rows).map(move |row| {
            let mut patches = vec![[0.0; 27]; columns];
            let mut bordered = vec![[0; 3]; 2 * columns + 1];
            for dy in 0..3 {
                let y = (2 * row + dy).checked_sub(1);
                let Some(line) = y.and_then(|y| rgb.chunks(3 * width).nth(y)) else { continue };
                bordered[1..=width].copy_from_slice(line.as_chunks().0);
                for (patch, pixels) in patches.iter_mut().zip(bordered.windows(3).step_by(2)) {
                    for (dx, pixel) in pixels.iter().enumerate() {
                        for channel in 0..3 {
                            patch[9 * channel + 3 * dy + dx] = f32::from(pixel[2 - channel]);
                        }
                    }
                }
            }
            let mut row = self.stem.apply(patches.as_flattened());
            row.iter_mut().for_each(|value| *value = value.max(0.0));
            row
        }))
    }
}

fn max_pool(mut rows: Rows, channels: usize) -> Rows {
    Box::new(std::iter::from_fn(move || {
        let (upper, lower) = rows.next().zip(rows.next())?;
        let tall: Row = upper.iter().zip(&lower).map(|(a, b)| a.max(*b)).collect();
        let mut pooled = Row::with_capacity(tall.len() / 2);
        for pair in tall.chunks(2 * channels) {
            let (left, right) = pair.split_at(channels);
            pooled.extend(left.iter().zip(right).map(|(a, b)| a.max(*b)));
        }
        Some(pooled)
    }))
}

/// Adds each cell of a map of half the size to the four that it covers.
fn add_upsampled(map: &mut [Row], smaller: &[Row]) {
    let channels = NECK_CHANNELS as usize;
    for (row, smaller) in map.iter_mut().zip(smaller.iter().flat_map(|row| [row, row])) {
        for (cell, smaller) in row.chunks_mut(channels).zip(smaller.chunks(channels).flat_map(|cell| [cell, cell])) {
            cell.iter_mut().zip(smaller).for_each(|(sum, term)| *sum += term);
        }
    }
}

fn decode(cell: &[f32], [column, row]: [usize; 2], stride: usize) -> Face {
    let sigmoid = |logit: f32| 1.0 / (1.0 + (-logit).exp());
    let stride = stride as f32;
    let [width, height] = [cell[3], cell[4]].map(|logarithm| logarithm.exp() * stride);
    Face {
        x: (column as f32 + cell[1]) * stride - width / 2.0,
        y: (row as f32 + cell[2]) * stride - height / 2.0,
        width,
        height,
        score: (sigmoid(cell[0]) * sigmoid(cell[5])).sqrt(),
    }
}

fn suppress_overlaps(mut faces: Vec<Face>) -> Vec<Face> {
    faces.sort_by(|a, b| b.score.total_cmp(&a.score));
    let mut kept: Vec<Face> = Vec::new();
    for face in faces {
        if kept.iter().all(|better| better.overlap(&face) <= MAX_OVERLAP) {
            kept.push(face);
        }
    }
    kept
}
