//! Measures whether a device agrees with the CPU on a model.
//!
//!     cargo run --release --example agree -- DEVICE MODEL TEXT_FILE [LAYERS]
//!
//! The reference is the CPU with f32 activations. The device agrees if, with 16-bit activations, the mean KL divergence
//! of its next-token distributions is at most twice the CPU's own with the same type, or three times in bf16.
//! Everything runs `native`. Each
//! chunk's first half is evaluated at once and its second a token at a time, so both kinds of kernel are measured.

use std::error::Error;
use std::process::ExitCode;

use lowbit::{Activations, DType, Device};
use lowbit_model::{Checkpoint, Chunks, Hub, LoadOptions, Model, kl_divergence, read_text};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const CHUNKS: usize = 2;
const CHUNK_LEN: usize = 256;

fn main() -> ExitCode {
    match run(&Vec::from_iter(std::env::args().skip(1))) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::from(2)
        }
    }
}

fn run(args: &[String]) -> Result<bool> {
    let [device, model, text, layers @ ..] = args else {
        return Err("usage: agree DEVICE MODEL TEXT_FILE [LAYERS]".into());
    };
    let device: Device = device.parse()?;
    let mut checkpoint = Checkpoint::open(Hub::from_env().resolve(model, &())?)?;
    if let Some(layers) = layers.first() {
        checkpoint.keep_layers(layers.parse()?)?;
    }
    let chunks = Chunks::new(&checkpoint.tokenizer()?, &read_text(text.as_ref())?, CHUNK_LEN, Some(CHUNKS))?;

    let reference = logits(&checkpoint, &chunks, &Device::cpu(), DType::F32)?;
    let mut agrees = true;
    for (dtype, allowance) in [(DType::Bf16, 3.0), (DType::F16, 2.0)] {
        let own = mean_divergence(&reference, &logits(&checkpoint, &chunks, &Device::cpu(), dtype)?);
        let other = mean_divergence(&reference, &logits(&checkpoint, &chunks, &device, dtype)?);
        let within = other <= allowance * own;
        let verdict = if within { "agrees" } else { "DISAGREES" };
        println!("{dtype}: mean KL {other:.3e} on {device}, {own:.3e} on cpu, ratio {:.2}: {verdict}", other / own);
        agrees &= within;
    }
    Ok(agrees)
}

fn logits(checkpoint: &Checkpoint, chunks: &Chunks, device: &Device, dtype: DType) -> Result<Vec<Vec<f32>>> {
    let stream = device.stream()?;
    let options = LoadOptions::default().dtype(dtype).activations(Activations::Native);
    let model = Model::load(&stream, checkpoint, options, &())?;
    let (mut session, mut rows) = (model.session(&stream)?, Vec::new());
    for chunk in chunks.iter() {
        let (prompt, rest) = chunk.split_at(CHUNK_LEN / 2);
        session.clear();
        session.append_with(prompt, |_, logits| rows.push(logits.to_vec()))?;
        for &token in rest {
            session.append(&[token])?;
            rows.push(session.logits()?);
        }
    }
    Ok(rows)
}

fn mean_divergence(reference: &[Vec<f32>], other: &[Vec<f32>]) -> f64 {
    reference.iter().zip(other).map(|(p, q)| kl_divergence(p, q)).sum::<f64>() / reference.len() as f64
}
