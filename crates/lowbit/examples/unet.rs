//! Runs one level of a U-Net in bf16: down, through the middle, and up again beside the skip connection.
//!
//!     cargo run --release --example unet [DEVICE]
//!
//! The result is held against that of `pytorch.py`, which runs the same block.

use lowbit::DType::{Bf16, F32};
use lowbit::{Conv, Device, Pool, Reduce, Result, Stream, Tensor, Upsample};

const SIDE: usize = 16;
/// The mean of each channel of the output.
const PYTORCH: [f32; 8] = [0.26933, 0.13397, 0.025961, 0.37979, 0.25402, 0.085374, 0.39625, 0.031103];

/// Values from −1 to 1 that any language can repeat.
fn pattern(stream: &Stream, shape: &[usize], seed: usize, factor: f32) -> Result<Tensor> {
    let values =
        (0..shape.iter().product()).map(|i: usize| (((i * i * 31 + i * seed) % 257) as f32 / 128.0 - 1.0) * factor);
    Tensor::from_f32(stream, Bf16, &Vec::from_iter(values), shape)
}

fn block(device: &str) -> Result<()> {
    let stream = &device.parse::<Device>()?.stream()?;
    let image = |channels, side| Tensor::zeros(stream, Bf16, [1, channels, side, side]);
    let layer = |x: &Tensor, channels| -> Result<Tensor> {
        let weight = pattern(stream, &[channels, x.shape()[1], 3, 3], 3, 0.25)?;
        let bias = pattern(stream, &[channels], 5, -0.125)?;
        let mut out = image(channels, x.shape()[2])?;
        Conv::new().padding([1]).bias(&bias).relu().run(stream, x, &weight, &mut out)?;
        Ok(out)
    };

    let skip = layer(&pattern(stream, &[1, 3, SIDE, SIDE], 7, 1.0)?, 16)?;
    let (mut pooled, mut joined) = (image(16, SIDE / 2)?, image(32 + 16, SIDE)?);
    Pool::max([2]).run(stream, &skip, &mut pooled)?;
    Upsample::Nearest.run_with_concat(stream, &layer(&pooled, 32)?, &skip, &mut joined)?;
    let out = layer(&joined, PYTORCH.len())?;

    let mut means = Tensor::zeros(stream, F32, [PYTORCH.len()])?;
    Reduce::Mean.run(stream, &out, [0, 2, 3], &mut means)?;
    for (channel, (mean, wanted)) in means.view().to_f32_vec(stream)?.into_iter().zip(PYTORCH).enumerate() {
        println!("channel {channel}: the mean is {mean:.5}, and PyTorch's {wanted:.5}");
        assert!((mean - wanted).abs() < 5e-3 * wanted, "the mean is over 0.5 % from PyTorch's");
    }
    Ok(())
}

fn main() -> Result<()> {
    block(&std::env::args().nth(1).unwrap_or("cpu".into()))
}

#[test]
fn it_agrees_with_pytorch() -> Result<()> {
    ["cpu", "sim:sm_80"].into_iter().try_for_each(block)
}
