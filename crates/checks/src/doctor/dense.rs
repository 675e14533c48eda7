//! The dense matmuls with a norm before them, W8A8, and Whisper's sampler. On a GPU these are the fused kernels.

use super::{
    Comparison, Doctor,
    operations::{compare, layer, random_tensor, to_device},
};
use crate::flat;
use anyhow::{Context, Result};
use candle_core::{DType, Device::Cpu, Tensor};
use vivad_ops::{Arithmetic, Device, KernelPath, LogprobOf, Norm, SamplerRow, WeightType, reference};

/// Together these shapes reach every dense matmul kernel, and leave its tiles partly filled.
const SHAPES: [Shape; 5] = [
    Shape { rows: 3, inputs: 1408, outputs: 83 },
    Shape { rows: 41, inputs: 384, outputs: 40 },
    Shape { rows: 70, inputs: 128, outputs: 83 },
    Shape { rows: 141, inputs: 384, outputs: 136 },
    Shape { rows: 1100, inputs: 128, outputs: 1032 },
];

#[derive(Clone, Copy)]
struct Shape {
    rows: usize,
    inputs: usize,
    outputs: usize,
}

pub(super) fn run(doctor: &mut Doctor) {
    for arithmetic in [Arithmetic::Float, Arithmetic::W8a8] {
        // The reference makes W8A8's roundings too. A value on the edge of a step can still go either way.
        let tolerance = if arithmetic == Arithmetic::W8a8 { 8e-3 } else { doctor.rounding(arithmetic) };
        for shape @ Shape { rows, inputs, outputs } in SHAPES {
            let name = format!("{} matmul of {rows} × {inputs} × {outputs}", arithmetic.name(doctor.device.target()));
            doctor.check(format!("{name}, after a norm, with GELU"), tolerance, |device| {
                after_norm(&device.with_kernels(KernelPath::Fused), shape, arithmetic)
            });
            doctor.check(format!("{name}, with a residual"), tolerance, |device| {
                with_residual(&device.with_kernels(KernelPath::Fused), shape, arithmetic)
            });
        }
    }
    doctor.check("matmul whose depth fills no whole stage", doctor.rounding(Arithmetic::Float), |device| {
        with_residual(
            &device.with_kernels(KernelPath::Fused),
            Shape { rows: 70, inputs: 240, outputs: 72 },
            Arithmetic::Float,
        )
    });
    doctor.check("greedy sampler", 1e-5, |device| sampler(&device.with_kernels(KernelPath::Fused)));
}

/// Rounds the values, so that every device is given the very same ones.
fn in_f16(x: &Tensor) -> Result<Tensor> {
    Ok(x.to_dtype(DType::F16)?.to_dtype(DType::F32)?)
}

fn expected(x: &Tensor, weight: &Tensor, bias: &Tensor, arithmetic: Arithmetic) -> Result<Tensor> {
    Ok(match arithmetic {
        Arithmetic::W8a8 => reference::linear(&reference::w8a8_operand(x)?, &reference::w8a8_operand(weight)?, bias)?,
        _ => reference::linear(x, weight, bias)?,
    })
}

fn after_norm(device: &Device, Shape { rows, inputs, outputs }: Shape, arithmetic: Arithmetic) -> Result<Comparison> {
    let (linear, weight, bias) = layer(device, WeightType::F16, [outputs, inputs], arithmetic)?;
    // The rows differ in their mean and their deviation, and one channel is an outlier, as in Whisper.
    let outlier = Tensor::from_iter((0..inputs).map(|input| if input == 77 { 40f32 } else { 0.0 }), &Cpu)?;
    let x = random_tensor(3, [rows, inputs], 3.0)?.broadcast_mul(&(random_tensor(4, [rows, 1], 1.0)? + 2.0)?)?;
    let x = in_f16(&x.broadcast_add(&random_tensor(5, [rows, 1], 5.0)?)?.broadcast_add(&outlier)?)?;
    let scale = random_tensor(6, [1, inputs], 2.0)?;
    let shift = random_tensor(7, [1, inputs], 1.0)?;
    let linear = linear.after_norm(Norm::layer(&flat(&scale)?, &flat(&shift)?, 1e-5, device)?)?;
    let normed = reference::layer_norm(&x, &scale, &shift, 1e-5)?;
    compare(
        &linear.forward_gelu(&to_device(device, &x, device.dtype())?)?,
        &expected(&normed, &weight, &bias, arithmetic)?.gelu_erf()?,
    )
}

fn with_residual(
    device: &Device,
    Shape { rows, inputs, outputs }: Shape,
    arithmetic: Arithmetic,
) -> Result<Comparison> {
    let (linear, weight, bias) = layer(device, WeightType::F16, [outputs, inputs], arithmetic)?;
    let x = in_f16(&random_tensor(3, [rows, inputs], 3.0)?)?;
    let residual = random_tensor(4, [rows, outputs], 1.0)?;
    let got =
        linear.forward_add(&to_device(device, &x, device.dtype())?, &to_device(device, &residual, device.dtype())?)?;
    compare(&got, &(expected(&x, &weight, &bias, arithmetic)? + residual)?)
}

/// Checks the greedy sampler against candle's softmax. In f16 many logits tie, and the lowest token must win.
fn sampler(device: &Device) -> Result<Comparison> {
    const VOCABULARY: usize = 5001;
    let allowed = [0x8421_0f00; 100];
    let rows = [
        SamplerRow { logprob: LogprobOf::Sampled, ..SamplerRow::GREEDY },
        SamplerRow { logprob: LogprobOf::Sampled, ..SamplerRow::greedy(&allowed) },
        SamplerRow { logprob: LogprobOf::Token(9), ..SamplerRow::greedy(&allowed) },
    ];
    let logits = to_device(device, &random_tensor(1, [rows.len(), VOCABULARY], 4.0)?, device.dtype())?;
    let mut got = Vec::new();
    for sampled in device.sample(&logits, &rows)? {
        got.extend(sampled.map(|one| [one.token as f32, one.logprob]).context("it took the logits for NaN")?);
    }
    let mut expected = Vec::new();
    for (row, logits) in rows.iter().zip(flat(&logits)?.chunks(VOCABULARY)) {
        let is_allowed = |token: usize| {
            row.allowed.is_none_or(|words| words.get(token / 32).is_some_and(|word| word >> (token % 32) & 1 == 1))
        };
        let masked = (0..VOCABULARY).map(|token| if is_allowed(token) { logits[token] } else { f32::MIN });
        let masked = Tensor::from_iter(masked, &Cpu)?;
        let best = masked.argmax(0)?.to_scalar::<u32>()?;
        let probed = logits[if let LogprobOf::Token(token) = row.logprob { token } else { best } as usize];
        expected.extend([best as f32, probed - masked.log_sum_exp(0)?.to_scalar::<f32>()?]);
    }
    Ok((got, expected, 1))
}
