//! Finds the kernels that a GPU would be asked for, by running the cases and a model's matmuls on a stand-in for it.

use std::time::Duration;

use lowbit_gpu::{Gpu, Instance};
use rayon::prelude::*;

use crate::{
    Activations, Conv, DType, Device, Format, Gate, Linear, Link, Matmul, MergedLinear, Producer, Result, RmsNorm,
    Tensor, Weight,
};

/// Llama-3-8B's projections, as `[N, K]`.
const SHAPES: [[usize; 2]; 4] = [[4096, 4096], [6144, 4096], [14336, 4096], [4096, 14336]];
const OUTPUT_LAYER: [usize; 2] = [128256, 4096];
const TOKENS: [usize; 11] = [1, 8, 16, 24, 32, 64, 96, 128, 192, 512, 4096];

/// Every kernel that the conformance suite and a model would launch on a typical GPU of this architecture.
pub fn kernels(arch: &str) -> Result<Vec<Instance>> {
    let gpu = Gpu::survey(arch)?;
    let device = Device(Some(gpu.clone()));
    // Some cases force a tiling. Without TMA, the rest reaches all of those that are ever chosen.
    let mut cases = super::check::cases();
    cases.retain(|case| gpu.arch().tma || !case.name().contains("/tiling/"));
    // Nothing is computed here, so the outcomes mean nothing.
    cases.par_iter().for_each(|case| drop(case.run(&device)));
    Format::ALL.iter().try_for_each(|&format| quantized_matmuls(&device, format))?;
    dense_matmuls(&device)?;
    links(&device)?;
    Ok(gpu.instances())
}

/// The matmul's tiling follows from its shape, and the cases' shapes are too small to call for all that a model does.
fn quantized_matmuls(device: &Device, format: Format) -> Result<()> {
    let stream = device.stream()?;
    let kinds =
        [(DType::Bf16, Activations::Native), (DType::F16, Activations::Native), (DType::Bf16, Activations::Int8)];
    let narrow: &[_] = match format {
        Format::Mxfp4 | Format::Nvfp4 | Format::Nvfp4Scaled => &[Activations::Mxfp4],
        Format::Int4 => &[Activations::Fp8, Activations::Fp8Token],
        Format::Fp8 => &[Activations::Fp8Token],
        Format::Int5 => &[Activations::Fp8],
        _ => &[],
    };
    for ([n, k], m) in SHAPES.into_iter().flat_map(|shape| TOKENS.map(|m| (shape, m))) {
        // SAFETY: a survey runs no kernel.
        let [weight, common] = [format, Format::Q4K].map(|format| unsafe { Weight::hollow(&stream, format, [n, k]) });
        let weight = weight?;
        let common = common?;
        for &(dtype, activations) in &kinds[..if format.has_integer_codes() { 3 } else { 2 }] {
            let x = Tensor::zeros(&stream, dtype, [m, k])?;
            let mut y = Tensor::zeros(&stream, dtype, [m, n])?;
            let linear = Linear::new(&weight).activations(activations);
            linear.run(&stream, &x, &mut y)?;
            if dtype == DType::F16 {
                linear.exact_weights().run(&stream, &x, &mut y)?;
            }
            if dtype == DType::F16 && n > 2 * k {
                // SAFETY: as above.
                let mut pair = unsafe { Weight::hollow(&stream, format, [n, k]) }?;
                pair.gated = true;
                Linear::new(&pair).run(&stream, &x, y.view_mut().narrow(1, 0..n / 2)?)?;
                if format == Format::Q4K {
                    Linear::new(&pair).gate(Gate::GeGlu).run(&stream, &x, y.view_mut().narrow(1, 0..n / 2)?)?;
                    MergedLinear::new(&[linear; 2]).gated().gate(Gate::GeGlu).run(&stream, &x, &mut y)?;
                }
                let pair = [linear, Linear::new(&common)];
                MergedLinear::new(&pair).gated().run(&stream, &x, &mut y)?;
            }
            for &narrow in narrow.iter().filter(|_| activations == Activations::Native) {
                linear.activations(narrow).run(&stream, &x, &mut y)?;
            }
        }
    }
    // SAFETY: as above.
    let output_layer = unsafe { Weight::hollow(&stream, format, OUTPUT_LAYER) }?;
    let x = Tensor::zeros(&stream, DType::F16, [64, OUTPUT_LAYER[1]])?;
    let mut logits = Tensor::zeros(&stream, DType::F32, [64, OUTPUT_LAYER[0]])?;
    Linear::new(&output_layer).exact_weights().run(&stream, &x, &mut logits)
}

/// Likewise for the largest tiles of the dense matmul, with whole chunks and with ragged ones.
fn dense_matmuls(device: &Device) -> Result<()> {
    let stream = device.stream()?;
    for (dtype, len) in [(DType::Bf16, 4096), (DType::F16, 4097), (DType::F32, 4096)] {
        let zeros = |shape: &[usize]| Tensor::zeros(&stream, dtype, shape);
        let (x, mut out) = (zeros(&[len, len])?, zeros(&[len, len])?);
        Matmul::new().run(&stream, &x, &x, &mut out)?;
        Matmul::new().run(&stream, x.view().transpose(0, 1)?, x.view().transpose(0, 1)?, &mut out)?;
        let image = zeros(&[64, len / 32 + len % 2, 32, 32])?;
        let weight = zeros(&[128, len / 32 + len % 2, 3, 3])?;
        Conv::new().run(&stream, &image, &weight, &mut zeros(&[64, 128, 30, 30])?)?;
    }
    Ok(())
}

/// The cases have no links, whose ranks must not be held up by other work on their GPU.
fn links(device: &Device) -> Result<()> {
    let (stream, other) = (&device.stream()?, &device.stream()?);
    let [mut link, _] = Link::pair([stream, other], [2, 4096], Duration::ZERO)?;
    // SAFETY: a survey runs no kernel.
    let weight = unsafe { Weight::hollow(stream, Format::Int4, [4096, 4096]) }?;
    for activations in [Activations::Native, Activations::Fp8, Activations::Int8Token] {
        let zeros = || Tensor::zeros(stream, DType::Bf16, [2, 4096]);
        let (x, mut normed, mut y) = (zeros()?, zeros()?, zeros()?);
        let norm = Producer::rms_norm(RmsNorm::new(0.0), &x).summed_over(&mut link);
        Linear::new(&weight).activations(activations).run_after(stream, norm, &mut normed, &mut y)?;
    }
    Ok(())
}
