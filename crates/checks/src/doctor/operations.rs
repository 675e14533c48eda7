//! The fused operations, at sizes that leave their tiles partly filled.

use super::{Comparison, Doctor};
use crate::{factors, flat, noise};
use anyhow::Result;
use candle_core::{DType, Device::Cpu, Tensor};
use vivad_ops::{
    Arithmetic::{self, Float, Int8, Int16},
    BLOCK_TOKENS, Device, HEAD_DIMS, Keys, KvCache, KvType, Linear, Lora, LoraBatch, Norm, Pooling, Rope, Spans,
    Weight, WeightType, reference, self_attention, swiglu,
};

/// Quantised matmuls round their input to 8 bits, as an int8 cache does its keys and values.
const QUANTISED: f64 = 2e-2;

pub(super) fn run(doctor: &mut Doctor) {
    use WeightType::{BF16, F16, F32, Q4_0, Q4K, Q5K, Q6K, Q8_0};
    let rounding = doctor.rounding(Float);
    for dtype in [F32, F16, BF16, Q8_0, Q4_0, Q4K, Q5K, Q6K] {
        let dense = dtype.block_size() == 1;
        let tolerance = if dense { rounding } else { QUANTISED };
        for rows in [1, 5, 67] {
            doctor.check(format!("product, {dtype:?}, {rows} rows"), tolerance, |device| {
                matmul(device, dtype, rows, 1.0)
            });
        }
        doctor.check(format!("product, {dtype:?}, inputs past the range of f16"), tolerance, |device| {
            matmul(device, dtype, 9, 2e5)
        });
        if dense {
            doctor.check(format!("product, {dtype:?}, with GELU"), rounding, |device| {
                encoder_matmul(device, dtype, Float)
            });
            doctor.check(format!("product, {dtype:?}, with a residual"), doctor.rounding(Int16), |device| {
                let (linear, weight, bias) = layer(device, dtype, [83, 600], Int16)?;
                let x = random_tensor(3, [21, 600], 3.0)?;
                let residual = random_tensor(4, [21, 83], 3.0)?;
                let got = linear.forward_add(
                    &to_device(device, &x, device.dtype())?,
                    &to_device(device, &residual, device.dtype())?,
                )?;
                compare(&got, &(reference::linear(&x, &weight, &bias)? + residual)?)
            });
            let name = format!("product, {dtype:?}, as in an encoder");
            let tolerance = doctor.rounding(Int16);
            doctor.check(name, tolerance, |device| encoder_matmul(device, dtype, Int16));
        }
    }
    doctor.check("product in int8", doctor.rounding(Int8), |device| encoder_matmul(device, F32, Int8));
    for (name, arithmetic, first) in [("", Int16, 2.0), (" in int8", Int8, -2.0)] {
        doctor.check(
            format!("product{name} of equal rows, whose sum is the largest"),
            doctor.rounding(arithmetic),
            |device| {
                let weight = Weight::from_values([vec![0.5; 1025], vec![-0.5; 1025]].concat(), 1025, F32)?;
                // Int8 activations are offsets from their group's minimum, so one low value pushes the others to 255.
                let x: Vec<_> = (0..1025).map(|at| if at % 128 == 5 { first } else { 2.0 }).collect();
                let sum = x.iter().sum::<f32>() / 2.0;
                let got = Linear::new(&weight, None, arithmetic, device)?.forward(&device.matrix(x, 1025)?)?;
                Ok((flat(&got)?, vec![sum, -sum], 2))
            },
        );
    }
    doctor.check("layer norm", rounding, |device| norm(device, true));
    doctor.check("RMS norm", rounding, |device| norm(device, false));
    doctor.check("SwiGLU", rounding, |device| {
        let gate = random_tensor(1, [7, 300], 9.0)?;
        let up = random_tensor(2, [7, 300], 1e5)?;
        compare(
            &swiglu(&to_device(device, &gate, DType::F32)?, &to_device(device, &up, DType::F32)?, device)?,
            &reference::swiglu(&gate, &up)?,
        )
    });
    for pooling in [Pooling::Mean, Pooling::First, Pooling::Max] {
        doctor.check(format!("pooling, {pooling:?}"), rounding, |device| pool(device, pooling));
    }
    doctor.check("mixed adapters", rounding, adapters);
    for width in HEAD_DIMS {
        doctor.check(format!("rotation, heads of {width}"), rounding.max(2e-4), |device| rope(device, width));
        doctor.check(format!("packed attention, heads of {width}"), rounding, |device| packed_attention(device, width));
        for (name, batch) in [
            ("prefill", &[PagedSequence::new(0, 70), PagedSequence::new(37, 21), PagedSequence::new(5, 1)][..]),
            ("decode", &[PagedSequence::new(700, 1), PagedSequence::new(0, 1), PagedSequence::new(63, 1)]),
            ("split keys", &[PagedSequence::new(62, 4), PagedSequence::new(600, 30), PagedSequence::new(255, 2)]),
            (
                "shared prefixes",
                &[
                    PagedSequence::new(300, 1),
                    PagedSequence::new(272, 1).sharing(17),
                    PagedSequence::new(9, 2),
                    PagedSequence::new(1100, 1),
                    PagedSequence::new(1056, 25).sharing(66),
                    PagedSequence::new(1080, 3).sharing(67),
                ],
            ),
        ] {
            if matches!(name, "prefill" | "decode") {
                doctor.check(format!("paged attention, {name}, heads of {width}, int8"), QUANTISED, |device| {
                    paged_attention(device, width, KvType::Int8, batch)
                });
            }
            doctor.check(format!("paged attention, {name}, heads of {width}"), rounding, |device| {
                paged_attention(device, width, KvType::Float, batch)
            });
        }
    }
}

pub(super) fn random_tensor(seed: u64, shape: [usize; 2], spread: f32) -> Result<Tensor> {
    Ok(Tensor::from_vec(noise(seed, shape, spread)?, &shape, &Cpu)?)
}

pub(super) fn to_device(device: &Device, tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    Ok(tensor.to_dtype(dtype)?.to_device(device.candle())?)
}

pub(super) fn compare(got: &Tensor, expected: &Tensor) -> Result<Comparison> {
    Ok((flat(got)?, flat(expected)?, expected.elem_count() / expected.dim(0)?))
}

/// A layer on the device, and its weight and bias on the host.
pub(super) fn layer(
    device: &Device,
    dtype: WeightType,
    shape: [usize; 2],
    arithmetic: Arithmetic,
) -> Result<(Linear, Tensor, Tensor)> {
    let weight = Weight::seeded(1, dtype, shape, 0.0, 0.1)?;
    let bias = random_tensor(2, [1, shape[0]], 1.0)?;
    Ok((Linear::new(&weight, Some(flat(&bias)?), arithmetic, device)?, weight.to_tensor(DType::F32, &Cpu)?, bias))
}

fn matmul(device: &Device, dtype: WeightType, rows: usize, spread: f32) -> Result<Comparison> {
    let (linear, weight, bias) = layer(device, dtype, [83, 768], Float)?;
    let x = random_tensor(3, [rows, 768], spread)?;
    let residual = random_tensor(4, [rows, 83], spread)?;
    let got = linear.forward_add(&to_device(device, &x, DType::F32)?, &to_device(device, &residual, DType::F32)?)?;
    compare(&got, &(reference::linear(&x, &weight, &bias)? + residual)?)
}

fn encoder_matmul(device: &Device, dtype: WeightType, arithmetic: Arithmetic) -> Result<Comparison> {
    let (linear, weight, bias) = layer(device, dtype, [601, 600], arithmetic)?;
    let x = random_tensor(3, [201, 600], 3.0)?;
    compare(
        &linear.forward_gelu(&to_device(device, &x, device.dtype())?)?,
        &reference::linear(&x, &weight, &bias)?.gelu_erf()?,
    )
}

fn norm(device: &Device, centred: bool) -> Result<Comparison> {
    let x = (random_tensor(1, [9, 300], 40.0)? + 25.0)?;
    let scale = random_tensor(2, [1, 300], 2.0)?;
    let shift = random_tensor(3, [1, 300], 1.0)?;
    if centred {
        let got = Norm::layer(&flat(&scale)?, &flat(&shift)?, 1e-5, device)?.forward(&to_device(
            device,
            &x,
            device.dtype(),
        )?)?;
        return compare(&got, &reference::layer_norm(&x, &scale, &shift, 1e-5)?);
    }
    let x = (x * 1e4)?;
    compare(
        &Norm::rms(&flat(&scale)?, 1e-6, device)?.forward(&to_device(device, &x, DType::F32)?)?,
        &reference::rms_norm(&x, &scale, 1e-6)?,
    )
}

fn pool(device: &Device, pooling: Pooling) -> Result<Comparison> {
    const WIDTH: usize = 300;
    let x = random_tensor(1, [40, WIDTH], 2.0)?;
    let got = pooling.apply(&to_device(device, &x, device.dtype())?, &Spans::packed([9, 1, 30], device)?)?;
    let values = x.to_vec2::<f32>()?;
    let mut expected = Vec::new();
    for rows in [&values[..9], &values[9..10], &values[10..]] {
        expected.extend((0..WIDTH).map(|column| match pooling {
            Pooling::Mean => rows.iter().map(|row| row[column]).sum::<f32>() / rows.len() as f32,
            Pooling::First => rows[0][column],
            Pooling::Max => rows.iter().map(|row| row[column]).fold(f32::MIN, f32::max),
        }));
    }
    Ok((flat(&got)?, expected, WIDTH))
}

fn rope(device: &Device, width: usize) -> Result<Comparison> {
    let frequencies: Vec<_> = (0..width / 2).map(|i| 1e6f32.powf(-2.0 * i as f32 / width as f32)).collect();
    let spans =
        Spans::causal([(3, Keys::Rows { first: 0, count: 3 }), (2, Keys::Rows { first: 3, count: 902 })], device)?;
    let x = random_tensor(1, [5, 3 * width], 2.0)?;
    let scale = random_tensor(2, [1, width], 2.0)?;
    let got = Rope::new(&frequencies, &spans)?
        .apply(&to_device(device, &x, DType::F32)?, Some(&Norm::rms(&flat(&scale)?, 1e-6, device)?))?;
    let positions = Tensor::new(&[0f32, 1.0, 2.0, 900.0, 901.0], &Cpu)?.reshape((5, 1, 1))?;
    let angles = positions.broadcast_mul(&Tensor::new(frequencies, &Cpu)?)?;
    compare(&got, &reference::rope(&reference::rms_norm(&x.reshape((5, 3, width))?, &scale, 1e-6)?, &angles)?)
}

fn packed_attention(device: &Device, head_dim: usize) -> Result<Comparison> {
    let lengths = [197, 1, 30];
    let width = 2 * head_dim;
    let qkv = random_tensor(1, [228, 3 * width], 2.0)?;
    let got = self_attention(&to_device(device, &qkv, device.dtype())?, &Spans::packed(lengths, device)?, 2)?;
    let expected = [0, 197, 198].into_iter().zip(lengths).map(|(start, length)| {
        let part = |index| qkv.narrow(0, start, length)?.narrow(1, index * width, width)?.contiguous();
        reference::attention(&part(0)?, &part(1)?, &part(2)?, head_dim, false)
    });
    compare(&got, &Tensor::cat(&expected.collect::<Result<Vec<_>, _>>()?, 0)?)
}

/// A sequence in a paged KV cache, whose blocks are out of order.
#[derive(Clone, Copy)]
struct PagedSequence {
    past: usize,
    new: usize,
    /// The blocks that it has in common with the sequence before it.
    shared: usize,
}

impl PagedSequence {
    fn new(past: usize, new: usize) -> Self {
        Self { past, new, shared: 0 }
    }

    fn sharing(self, shared: usize) -> Self {
        Self { shared, ..self }
    }
}

fn paged_attention(device: &Device, head_dim: usize, kv_type: KvType, batch: &[PagedSequence]) -> Result<Comparison> {
    const BLOCKS: usize = 70;
    let mut cache = KvCache::new(batch.len() * BLOCKS * BLOCK_TOKENS, 2, head_dim, kv_type, device)?;
    let width = 2 * head_dim;
    let mut queries = Vec::new();
    let mut expected = Vec::new();
    let mut tables = Vec::new();
    let mut table = Vec::new();
    let mut stored = [Vec::new(), Vec::new()];
    for (index, &PagedSequence { past, new, shared }) in batch.iter().enumerate() {
        let count = past + new;
        let seed = 10 * index as u64;
        let kept = shared * BLOCK_TOKENS;
        table.splice(shared.., (shared..BLOCKS).rev().map(|block| (batch.len() * block + index) as u32));
        for (rows, seed) in stored.iter_mut().zip(seed + 1..) {
            rows.splice(kept * width.., noise(seed, [count - kept, width], 2.0)?);
        }
        let [keys, values] = stored.each_ref().map(|rows| Tensor::from_slice(rows, (count, width), &Cpu));
        let own = random_tensor(seed + 3, [new, 3 * width], 2.0)?;
        let keys = keys?;
        let values = values?;
        let whole = Spans::causal([(count, Keys::Blocks { table: &table, count })], device)?;
        cache.append(&to_device(device, &keys, DType::F32)?, &to_device(device, &values, DType::F32)?, &whole)?;
        expected.push(reference::attention(&own, &keys, &values, head_dim, true)?);
        queries.push(own);
        tables.push(table.clone());
    }
    let spans = batch
        .iter()
        .zip(&tables)
        .map(|(&PagedSequence { past, new, .. }, table)| (new, Keys::Blocks { table, count: past + new }));
    let got =
        cache.attend(&to_device(device, &Tensor::cat(&queries, 0)?, DType::F32)?, &Spans::causal(spans, device)?)?;
    compare(&got, &Tensor::cat(&expected, 0)?)
}

fn adapters(device: &Device) -> Result<Comparison> {
    let shape @ [outputs, inputs] = [150, 300];
    let x = random_tensor(1, [5, inputs], 2.0)?;
    let base = random_tensor(2, [5, outputs], 0.1)?;
    let adapter = |rank| -> Result<_> {
        Ok(Lora::new(vec![Some(factors(1, 2, shape)?), Some(factors(rank as u64, rank, shape)?)], device)?)
    };
    let low = adapter(3)?;
    let high = adapter(16)?;
    let other = Lora::new(vec![Some(factors(1, 2, shape)?), None], device)?;
    let batch = LoraBatch::new([(2, Some(&low)), (1, None), (1, Some(&high)), (1, Some(&other))], device)?;
    let got = batch.add(1, &to_device(device, &x, DType::F32)?, to_device(device, &base, DType::F32)?)?;
    let expected = [3, 3, 0, 16, 0].into_iter().enumerate().map(|(row, rank)| -> Result<_> {
        let x = x.narrow(0, row, 1)?;
        let base = base.narrow(0, row, 1)?;
        let Some(factors) = (rank > 0).then(|| factors(rank as u64, rank, shape)).transpose()? else { return Ok(base) };
        let down = Tensor::from_vec(factors.lora_a, (rank, inputs), &Cpu)?;
        let up = Tensor::from_vec(factors.lora_b, (rank, outputs), &Cpu)?;
        Ok((base + x.matmul(&down.t()?)?.matmul(&up)?)?)
    });
    compare(&got, &Tensor::cat(&expected.collect::<Result<Vec<_>>>()?, 0)?)
}
