//! Each op against candle's own arithmetic, on operands with offsets and odd strides. With the feature `cuda`, on a GPU.

use candle_core::{D, DType, Device, Module, Result, Tensor};
use lowbit::{Attention, FatRelu, Format, Gelu, LinearAttention, Rope, Softmax};
use lowbit_candle::{QuantEmbedding, QuantLinear};

fn device() -> Result<Device> {
    if cfg!(feature = "cuda") { Device::new_cuda(0) } else { Ok(Device::Cpu) }
}

/// Values within ±1 in a view that starts inside its storage, has gaps between rows and swaps its first dimensions.
fn awkward(device: &Device, seed: f64, shape: &[usize]) -> Result<Tensor> {
    let mut stored = shape.to_vec();
    let last = shape.len() - 1;
    let second = shape.len().saturating_sub(2).min(1);
    stored.swap(0, second);
    stored[last] += 3;
    let counts = Tensor::arange(0f32, stored.iter().product::<usize>() as f32, device)?;
    (counts + seed)?.sqr()?.sin()?.reshape(stored)?.narrow(last, 1, shape[last])?.transpose(0, second)
}

#[track_caller]
fn assert_close(got: Tensor, want: Tensor, bound: f32) -> Result<()> {
    let error = ((got.to_dtype(DType::F32)? - &want)?.norm()? / want.norm()?)?.to_scalar::<f32>()?;
    assert!(error < bound, "the error is {error}");
    Ok(())
}

fn shares(weights: Tensor) -> Result<Tensor> {
    weights.broadcast_div(&weights.sum_keepdim(D::Minus1)?)
}

#[test]
fn layers_take_formats_that_candle_lacks() -> Result<()> {
    let device = &device()?;
    let (matrix, bias) = (awkward(device, 0.0, &[24, 256])?, awkward(device, 0.1, &[24])?);
    for format in [Format::Iq3S, Format::Iq4Xs, Format::Mxfp4] {
        let layer = QuantLinear::quantize(&matrix, format)?.bias(bias.clone());
        let dense =
            QuantEmbedding::new(layer.weight().clone(), DType::F32).forward(&Tensor::arange(0, 24u32, device)?)?;
        assert_close(dense.clone(), matrix.clone(), 0.2)?;
        let cube = awkward(device, 0.2, &[2, 3, 256])?;
        for x in [cube.get(1)?, cube.get(1)?.get(2)?.broadcast_left(4)?, cube.to_dtype(DType::BF16)?, cube] {
            let want = x.to_dtype(DType::F32)?.contiguous()?.broadcast_matmul(&dense.t()?)?.broadcast_add(&bias)?;
            assert_close(layer.forward(&x)?, want, 1.2e-2)?;
        }
    }
    Ok(())
}

#[test]
fn attention_takes_views_and_a_mask() -> Result<()> {
    let device = &device()?;
    let [q, k, v] = [0.0, 0.1, 0.2].map(|seed| awkward(device, seed, &[2, 3, 5, 16]).unwrap());
    let mask = awkward(device, 0.3, &[5, 5])?;
    let earlier = Tensor::tril2(5, DType::F32, device)?;
    let scores = |q: &Tensor, k: &Tensor| q.contiguous()?.matmul(&k.t()?.contiguous()?);
    let mix = |weights: Tensor| shares(weights.broadcast_mul(&earlier)?)?.matmul(&v.contiguous()?);
    let got = lowbit_candle::attention(&q, &k, &v, Some(&mask), Attention::new().causal())?;
    assert_close(got, mix((scores(&q, &k)? / 4.0)?.broadcast_add(&mask)?.exp()?)?, 1e-5)?;
    let got = lowbit_candle::linear_attention(&q, &k, &v, LinearAttention::new().causal())?;
    assert_close(got, mix(scores(&(q.elu(1.0)? + 1.0)?, &(k.elu(1.0)? + 1.0)?)?)?, 1e-5)
}

#[test]
fn fused_ops_take_views() -> Result<()> {
    let device = &device()?;
    let [x, y] = [0.0, 0.1].map(|seed| awkward(device, seed, &[2, 3, 16]).unwrap());
    let [weight, bias] = [0.2, 0.3].map(|seed| awkward(device, seed, &[16]).unwrap());
    let norm = |x: &Tensor| x.broadcast_div(&(x.sqr()?.mean_keepdim(2)? + 0.5)?.sqrt()?)?.broadcast_mul(&weight);
    assert_close(lowbit_candle::rms_norm(&x, Some(&weight), 0.5)?, norm(&x)?, 1e-5)?;
    let (sum, normed) = lowbit_candle::add_rms_norm(&x, &y, Some(&weight), 0.5)?;
    assert_close(normed, norm(&sum)?, 1e-5)?;
    assert_close(sum, (&x + &y)?, 1e-5)?;
    let want = norm(&x.broadcast_sub(&x.mean_keepdim(2)?)?)?.broadcast_add(&bias)?;
    assert_close(lowbit_candle::layer_norm(&x, Some(&weight), Some(&bias), 0.5)?, want, 1e-5)?;
    assert_close(lowbit_candle::softmax(&x, Softmax::new())?, shares(x.exp()?)?, 1e-5)?;
    assert_close(lowbit_candle::swiglu(&x, &y)?, (x.silu()? * &y)?, 1e-5)?;
    assert_close(lowbit_candle::gelu(&x, Some(&y), Gelu::Erf)?, (x.gelu_erf()? * &y)?, 1e-5)?;
    assert_close(lowbit_candle::fat_relu(&x, Some(&y), FatRelu::new(0.0))?, (x.relu()? * &y)?, 1e-5)?;

    // With a base of one, every pair rotates by its position.
    let positions = Tensor::new(&[9u32, 4, 1], device)?.narrow(0, 1, 2)?;
    let halves = x.chunk(2, 2)?;
    let angles = positions.to_dtype(DType::F32)?.reshape((2, 1, 1))?;
    let quarter = [halves[1].neg()?, halves[0].clone()];
    let want = (x.broadcast_mul(&angles.cos()?)? + Tensor::cat(&quarter, 2)?.broadcast_mul(&angles.sin()?))?;
    assert_close(lowbit_candle::rope(&x, &positions, Rope::new(1.0))?, want, 1e-5)
}

#[test]
fn bad_operands_name_their_cause() -> Result<()> {
    let ones = |shape: &[usize], dtype| Tensor::ones(shape, dtype, &Device::Cpu);
    let layer = QuantLinear::quantize(&ones(&[1, 32], DType::F32)?, Format::Q4_0)?;
    let refusals = [
        (layer.forward(&ones(&[2, 33], DType::F32)?), "33"),
        (layer.forward(&ones(&[2, 32], DType::F64)?), "takes tensors of f32"),
        (QuantEmbedding::new(layer.weight().clone(), DType::F32).forward(&ones(&[1], DType::U32)?), "out of range"),
    ];
    for (result, cause) in refusals {
        assert!(result.as_ref().is_err_and(|error| error.to_string().contains(cause)), "{result:?}");
    }
    assert_eq!(layer.forward(&ones(&[0, 32], DType::F32)?)?.dims(), [0, 1]);
    Ok(())
}
