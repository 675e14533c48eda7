//! What each fused operation computes, in plain candle on f32. `vivad doctor` compares the two.

use candle_core::{D, Result, Tensor};

pub fn linear(x: &Tensor, weight: &Tensor, bias: &Tensor) -> Result<Tensor> {
    x.matmul(&weight.t()?)?.broadcast_add(bias)
}

pub fn swiglu(gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    gate.silu()? * up
}

pub fn rms_norm(x: &Tensor, scale: &Tensor, epsilon: f64) -> Result<Tensor> {
    x.broadcast_div(&(x.sqr()?.mean_keepdim(D::Minus1)? + epsilon)?.sqrt()?)?.broadcast_mul(scale)
}

pub fn layer_norm(x: &Tensor, scale: &Tensor, shift: &Tensor, epsilon: f64) -> Result<Tensor> {
    rms_norm(&x.broadcast_sub(&x.mean_keepdim(D::Minus1)?)?, scale, epsilon)?.broadcast_add(shift)
}

/// `x`: [tokens, heads, width]. `angles`: [tokens, 1, width / 2].
pub fn rope(x: &Tensor, angles: &Tensor) -> Result<Tensor> {
    let cos = angles.cos()?;
    let sin = angles.sin()?;
    let halves = x.chunk(2, 2)?;
    let first = (halves[0].broadcast_mul(&cos)? - halves[1].broadcast_mul(&sin)?)?;
    let second = (halves[1].broadcast_mul(&cos)? + halves[0].broadcast_mul(&sin)?)?;
    Tensor::cat(&[first, second], 2)
}

/// One sequence. Each input is [tokens, heads * head_dim], and the queries are the last tokens.
pub fn attention(queries: &Tensor, keys: &Tensor, values: &Tensor, head_dim: usize, causal: bool) -> Result<Tensor> {
    let (new, width) = queries.dims2()?;
    let (all, kv_width) = keys.dims2()?;
    let hidden = |i: usize| if causal && i % all + new > all + i / all { f32::NEG_INFINITY } else { 0.0 };
    let mask = Tensor::from_iter((0..new * all).map(hidden), queries.device())?.reshape((new, all))?;
    let head_of = |x: &Tensor, head: usize| x.narrow(1, head * head_dim, head_dim)?.contiguous();
    let heads = (0..width / head_dim).map(|head| {
        let shared = head / (width / kv_width);
        let scores = (head_of(queries, head)?.matmul(&head_of(keys, shared)?.t()?)? / (head_dim as f64).sqrt())?;
        let scores = (scores + &mask)?;
        let weights = scores.broadcast_sub(&scores.max_keepdim(1)?)?.exp()?;
        weights.broadcast_div(&weights.sum_keepdim(1)?)?.matmul(&head_of(values, shared)?)
    });
    Tensor::cat(&heads.collect::<Result<Vec<_>>>()?, 1)
}

/// The values that stand in for `x` in a W8A8 matmul: each 128 rotated by a Hadamard matrix, and each row rounded to int8.
pub fn w8a8_operand(x: &Tensor) -> Result<Tensor> {
    const GROUP: usize = 128;
    let sign =
        |index: usize| if ((index / GROUP) & (index % GROUP)).count_ones().is_multiple_of(2) { 1f32 } else { -1.0 };
    let hadamard = Tensor::from_iter((0..GROUP * GROUP).map(sign), x.device())?.reshape((GROUP, GROUP))?;
    let rotated = (x.reshape(((), GROUP))?.matmul(&hadamard)? / (GROUP as f64).sqrt())?.reshape(x.shape())?;
    let steps = (rotated.abs()?.max_keepdim(1)? / 127.0)?;
    rotated.broadcast_div(&steps)?.round()?.broadcast_mul(&steps)
}
