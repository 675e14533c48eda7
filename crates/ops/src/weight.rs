//! A matrix as a checkpoint stores it, in host memory.

use crate::WeightType;
use bytes::Bytes;
use candle_core::{DType, Result, Tensor, bail, quantized::QTensor};
use half::{bf16, f16};
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use std::{fs::File, io, path::Path};

/// Maps a file of weights. Loaders copy what they keep, so the map lasts only for the load.
pub fn map_file(path: &Path) -> io::Result<Bytes> {
    // SAFETY: the map is read-only, and checkpoints are replaced, not edited, while they load.
    Ok(Bytes::from_owner(unsafe { memmap2::Mmap::map(&File::open(path)?)? }))
}

#[derive(Clone)]
pub struct Weight {
    dtype: WeightType,
    rows: usize,
    columns: usize,
    bytes: Bytes,
}

impl Weight {
    pub fn new(dtype: WeightType, rows: usize, columns: usize, bytes: Bytes) -> Result<Self> {
        if rows * columns == 0
            || !columns.is_multiple_of(dtype.block_size())
            || bytes.len() != Self::stored_bytes(dtype, rows * columns)
        {
            bail!("{} bytes do not hold a {rows} × {columns} matrix of {dtype:?}", bytes.len());
        }
        Ok(Self { dtype, rows, columns, bytes })
    }

    pub fn stored_bytes(dtype: WeightType, values: usize) -> usize {
        values / dtype.block_size() * dtype.type_size()
    }

    /// Rounds or quantises `values` to `dtype`.
    pub fn from_values(values: Vec<f32>, columns: usize, dtype: WeightType) -> Result<Self> {
        let matrix = Tensor::from_vec(values, ((), columns), &candle_core::Device::Cpu)?;
        let bytes = QTensor::quantize(&matrix, dtype)?.data()?.into_owned();
        Self::new(dtype, matrix.dim(0)?, columns, bytes.into())
    }

    /// Uniform values within `spread` of `mean`. A matrix of over a million values is put together from runs that are
    /// drawn from its first million, so that a full-size model is made in seconds. Repeating whole rows would be no
    /// quicker, and would add up errors that cancel in a real model.
    pub fn seeded(seed: u64, dtype: WeightType, [rows, columns]: [usize; 2], mean: f32, spread: f32) -> Result<Self> {
        /// Every type's block size divides this.
        const RUN: usize = 256;
        let mut random = SmallRng::seed_from_u64(seed);
        let drawn_rows = rows.min((1 << 20) / columns + 1);
        let values = (0..drawn_rows * columns).map(|_| mean + spread * random.random_range(-1.0..1.0f32));
        let drawn = Self::from_values(values.collect(), columns, dtype)?.bytes;
        let runs: Vec<_> = drawn.chunks_exact(Self::stored_bytes(dtype, RUN)).collect();
        let length = Self::stored_bytes(dtype, rows * columns);
        let mut bytes = Vec::with_capacity(length + Self::stored_bytes(dtype, RUN));
        bytes.extend_from_slice(&drawn);
        while bytes.len() < length {
            bytes.extend_from_slice(runs[random.random_range(0..runs.len())]);
        }
        bytes.truncate(length);
        Self::new(dtype, rows, columns, bytes.into())
    }

    pub fn dtype(&self) -> WeightType {
        self.dtype
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(crate) fn row_bytes(&self, row: usize) -> &[u8] {
        let length = self.bytes.len() / self.rows;
        &self.bytes[row * length..][..length]
    }

    /// The given rows as f32, end to end.
    pub fn gather(&self, rows: impl IntoIterator<Item = usize>) -> Result<Vec<f32>> {
        let mut values = Vec::new();
        for row in rows {
            if row >= self.rows {
                bail!("a row past the end of a table of {} was asked for", self.rows);
            }
            let bytes = self.row_bytes(row);
            match self.dtype {
                WeightType::F32 => values.extend(bytes.as_chunks().0.iter().map(|b| f32::from_le_bytes(*b))),
                WeightType::F16 => values.extend(bytes.as_chunks().0.iter().map(|b| f16::from_le_bytes(*b).to_f32())),
                WeightType::BF16 => values.extend(bytes.as_chunks().0.iter().map(|b| bf16::from_le_bytes(*b).to_f32())),
                blocks => values.extend(blocks.from_data(bytes.into()).dequantize(self.columns)?.as_slice::<f32>()?),
            }
        }
        Ok(values)
    }

    pub fn values(&self) -> Result<Vec<f32>> {
        self.gather(0..self.rows)
    }

    pub fn to_tensor(&self, dtype: DType, device: &candle_core::Device) -> Result<Tensor> {
        let shape = [self.rows, self.columns];
        // Converted on the host, so that the device never holds two copies.
        let host = match self.dtype {
            WeightType::F16 => Tensor::from_raw_buffer(&self.bytes, DType::F16, &shape, &candle_core::Device::Cpu)?,
            _ => Tensor::from_vec(self.values()?, &shape, &candle_core::Device::Cpu)?,
        };
        host.to_dtype(dtype)?.to_device(device)
    }

    /// A copy of the given rows, still in the stored type.
    pub fn select(&self, rows: impl Iterator<Item = usize>) -> Self {
        let rows: Vec<&[u8]> = rows.map(|row| self.row_bytes(row)).collect();
        Self { rows: rows.len(), bytes: rows.concat().into(), ..*self }
    }

    /// The rows of `parts`, one part after another.
    pub fn stack(parts: &[Self]) -> Result<Self> {
        let first = &parts[0];
        if parts.iter().any(|part| part.dtype != first.dtype) {
            bail!("the query, key and value matrices of one layer are stored in different types");
        }
        let bytes = parts.iter().map(Self::bytes).collect::<Vec<_>>().concat();
        Self::new(first.dtype, parts.iter().map(Self::rows).sum(), first.columns, bytes.into())
    }
}
