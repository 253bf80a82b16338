//! Runs a layer in a format that candle cannot load: `iq_layer [FILE.gguf TENSOR]`, or else a random `iq3_s` one.

use candle_core::{DType, Device, Module, Tensor};
use lowbit::Format;
use lowbit_candle::{QuantEmbedding, QuantLinear};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = Device::cuda_if_available(0)?;
    let layer = match &Vec::from_iter(std::env::args().skip(1))[..] {
        [] => QuantLinear::quantize(&Tensor::randn(0f32, 1.0, (256, 512), &device)?, Format::Iq3S)?,
        [path, name] => QuantLinear::load(lowbit_formats::gguf::open(path)?.tensor(name)?, &device)?,
        _ => return Err("usage: iq_layer [FILE.gguf TENSOR]".into()),
    };
    let weight = layer.weight();
    let x = Tensor::randn(0f32, 1.0, (4, weight.columns()), &device)?;
    let y = layer.forward(&x)?;

    let rows = Tensor::arange(0, weight.rows() as u32, &device)?;
    let want = x.matmul(&QuantEmbedding::new(weight.clone(), DType::F32).forward(&rows)?.t()?)?;
    let error = ((&y - &want)?.norm()? / want.norm()?)?.to_scalar::<f32>()?;
    println!("{weight:?}: {:?}, within {error:.1e} of candle's matmul with the decoded weight", y.shape());
    Ok(())
}
