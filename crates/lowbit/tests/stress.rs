//! A decoding step under the loads of a server: many threads, a graph that is replayed for long, and a full GPU.
//! And weights and parameters past 2³² bytes, which are too large for the conformance suite.

use std::sync::Barrier;
use std::{fs, thread};

use lowbit::{
    Attention, DType, Device, Embedding, Error, ExpertLinear, Experts, Format, Linear, Parameter, Result, RmsNorm, Sgd,
    Stream, Tensor, TensorData, View, Weight, argmax,
};

const HEADS: usize = 16;
const HEAD: usize = 64;
const WIDTH: usize = HEADS * HEAD;
const KEYS: usize = 3000;

fn noise(count: usize, scale: f32) -> Vec<f32> {
    let hash = |at: u64| (at * at).wrapping_mul(2_654_435_761) % 65_521;
    (0..count as u64).map(|at| (hash(at) as f32 / 32_760.0 - 1.0) * scale).collect()
}

/// What streams share. The sizes make a GPU split both the matmuls and the keys, which is where it keeps state.
struct Layer {
    weights: [Weight; 2],
    cache: Tensor,
}

/// One stream's operands.
struct Step {
    x: Tensor,
    between: [Tensor; 2],
    best: Tensor,
}

impl Layer {
    fn new(stream: &Stream) -> Result<Self> {
        let weight = |format| Weight::quantize(stream, &noise(WIDTH * WIDTH, 0.2), [WIDTH, WIDTH], format);
        let cache = Tensor::from_f32(stream, DType::Bf16, &noise(2 * KEYS * HEAD, 1.0), [1, 2, KEYS, HEAD])?;
        let layer = Self { weights: [weight(Format::Q4K)?, weight(Format::Q8_0)?], cache };
        stream.synchronize().map(|()| layer)
    }
}

impl Step {
    fn new(stream: &Stream, tokens: usize) -> Result<Self> {
        let x = Tensor::from_f32(stream, DType::Bf16, &noise(tokens * WIDTH, 1.0), [tokens, WIDTH])?;
        let zeros = || Tensor::zeros(stream, DType::Bf16, [tokens, WIDTH]);
        Ok(Self { x, between: [zeros()?, zeros()?], best: Tensor::zeros(stream, DType::U32, [tokens])? })
    }

    /// Each op overwrites what the one before it read, so none can be left out or overtake another unseen.
    fn run(&mut self, stream: &Stream, Layer { weights, cache }: &Layer) -> Result<()> {
        let [a, b] = &mut self.between;
        let heads = [1, self.x.shape()[0], HEADS, HEAD];
        RmsNorm::new(1e-6).run(stream, &self.x, &mut *a)?;
        Linear::new(&weights[0]).run(stream, &*a, &mut *b)?;
        let q = b.view().reshape(heads)?.transpose(1, 2)?;
        let out = a.view_mut().reshape(heads)?.transpose(1, 2)?;
        Attention::new().causal().run(stream, q, cache, cache, out)?;
        Linear::new(&weights[1]).run(stream, &*a, &mut *b)?;
        argmax(stream, &*b, &mut self.best)
    }

    fn result(&self, stream: &Stream) -> Result<(Vec<f32>, Vec<u32>)> {
        let y = self.between[1].view().to_f32_vec(stream)?;
        assert!(y.iter().all(|y| y.is_finite()) && y.iter().any(|&y| y != 0.0));
        Ok((y, self.best.view().to_vec(stream)?))
    }
}

fn once(stream: &Stream, layer: &Layer, tokens: usize) -> Result<(Vec<f32>, Vec<u32>)> {
    let mut step = Step::new(stream, tokens)?;
    step.run(stream, layer)?;
    step.result(stream)
}

fn eight_threads_agree_with_one(device: &Device, rounds: usize) -> Result<()> {
    let stream = device.stream()?;
    let start = &Barrier::new(8);
    let layer = &Layer::new(&stream)?;
    let work = |tokens: usize| {
        start.wait();
        let stream = device.stream()?;
        let first = once(&stream, layer, tokens)?;
        for _ in 1..rounds {
            assert_eq!(once(&stream, layer, tokens)?, first);
        }
        Ok::<_, Error>((tokens, first))
    };
    // The threads go first, so that they also race to compile.
    let results = thread::scope(|scope| {
        [1, 1, 2, 5, 8, 8, 24, 70].map(|tokens| scope.spawn(move || work(tokens))).map(|thread| thread.join().unwrap())
    });
    for result in results {
        let (tokens, got) = result?;
        assert_eq!(got, once(&stream, layer, tokens)?);
    }
    Ok(())
}

fn resident_pages() -> usize {
    fs::read_to_string("/proc/self/statm").unwrap().split(' ').nth(1).unwrap().parse().unwrap()
}

fn replays_keep_their_bits_and_their_memory(device: &Device) -> Result<()> {
    let stream = device.stream()?;
    let layer = Layer::new(&stream)?;
    let mut step = Step::new(&stream, 2)?;
    let want = once(&stream, &layer, 2)?;
    let graph = stream.capture(|| step.run(&stream, &layer))?;
    let replay = |thousands: usize| -> Result<_> {
        for _ in 0..10 * thousands {
            (0..100).try_for_each(|_| stream.replay(&graph))?;
            assert_eq!(step.result(&stream)?, want);
        }
        Ok((device.memory()?, resident_pages()))
    };
    let ((gpu, pages), (gpu_after, pages_after)) = (replay(1)?, replay(100)?);
    assert_eq!(gpu_after, gpu);
    // The least that an allocation could leak, 16 bytes a replay, would come to 390 pages.
    assert!(pages_after < pages + 300, "the host grew from {pages} to {pages_after} pages");
    Ok(())
}

fn work_goes_on_when_the_gpu_was_full(device: &Device) -> Result<()> {
    let stream = device.stream()?;
    let layer = Layer::new(&stream)?;
    let want = once(&stream, &layer, 70)?;
    let mut ballast = Vec::new();
    for bytes in [1 << 32, 1 << 26, 1 << 20, 1 << 14] {
        let full = loop {
            match Tensor::zeros(&stream, DType::U8, [bytes]) {
                Ok(tensor) => ballast.push(tensor),
                Err(error) => break error,
            }
        };
        assert!(matches!(full, Error::OutOfMemory { .. }), "{full}");
    }
    assert!(matches!(once(&stream, &layer, 70), Err(Error::OutOfMemory { .. })));
    assert!(matches!(Layer::new(&stream), Err(Error::OutOfMemory { .. })));
    drop(ballast);
    assert_eq!(once(&stream, &Layer::new(&stream)?, 70)?, want);
    Ok(())
}

/// Only the last rows are not zeros, and they lie past 2³² bytes.
fn huge_weights_keep_their_last_rows(stream: &Stream) -> Result<()> {
    let [count, n, k] = [1000, 512, 8192];
    let tail = Weight::quantize(stream, &noise(n * k, 0.02), [n, k], Format::Q8_0)?;
    let tail_blocks = tail.to_blocks(stream)?;
    let rows = count * n;
    let mut blocks = vec![0; count * tail_blocks.len()];
    blocks[(count - 1) * tail_blocks.len()..].copy_from_slice(&tail_blocks);
    let weight = Weight::load(stream, TensorData::new("huge", Format::Q8_0, &[rows, k], &blocks)?)?;
    let experts = Experts::load(stream, TensorData::new("huge", Format::Q8_0, &[count, n, k], &blocks)?)?;
    let floats = |shape: &[usize]| Tensor::zeros(stream, DType::F32, shape);
    let agree = |got: View, want: &Tensor| -> Result<()> {
        let got = got.to_f32_vec(stream)?;
        let want = want.view().to_f32_vec(stream)?;
        let distance: f32 = got.iter().zip(&want).map(|(got, want)| (got - want).powi(2)).sum();
        assert!((distance / want.iter().map(|want| want * want).sum::<f32>()).sqrt() < 5e-3);
        Ok(())
    };
    for m in [1, 24, 300] {
        let x = Tensor::from_f32(stream, DType::Bf16, &noise(m * k, 1.0), [m, k])?;
        let mut want = floats(&[m, n])?;
        let mut y = floats(&[m, rows])?;
        let mut routed = floats(&[m, 1, n])?;
        Linear::new(&tail).run(stream, &x, &mut want)?;
        Linear::new(&weight).run(stream, &x, &mut y)?;
        agree(y.view().narrow(1, rows - n..rows)?, &want)?;
        let ids = Tensor::from_slice(stream, &vec![count as u32 - 1; m], [m, 1])?;
        ExpertLinear::new(&experts).run(stream, &x, &ids, &mut routed)?;
        agree(routed.view(), &want)?;
    }
    let (mut want, mut found) = (floats(&[n, k])?, floats(&[n, k])?);
    tail.dequantize(stream, &mut want)?;
    let ids = Tensor::from_slice(stream, &Vec::from_iter((rows - n) as u32..rows as u32), [n])?;
    Embedding::new(&weight).run(stream, &ids, &mut found)?;
    agree(found.view(), &want)
}

fn a_step_reaches_the_end_of_a_huge_parameter(stream: &Stream) -> Result<()> {
    let (len, zeros) = ((1 << 32) + 3, |len| Tensor::zeros(stream, DType::Bf16, [len]));
    let (mut gradient, mut weights) = (zeros(len)?, zeros(len)?);
    gradient.view_mut().narrow(0, len - 4..len)?.copy_from_f32(stream, &[2.0, 4.0, 6.0, 8.0])?;
    Sgd::new(0.5).run(stream, [Parameter::new(&gradient, &mut weights)])?;
    assert_eq!(weights.view().narrow(0, len - 4..len)?.to_f32_vec(stream)?, [-1.0, -2.0, -3.0, -4.0]);
    Ok(())
}

#[test]
fn eight_threads_on_the_cpu() -> Result<()> {
    eight_threads_agree_with_one(&Device::cpu(), 2)
}

/// One test, because each part needs the GPU to itself.
#[test]
#[ignore = "needs a GPU to itself"]
fn on_a_gpu() -> Result<()> {
    let [gpu, .., _cpu] = &Device::all()?[..] else { panic!("there is no GPU") };
    eight_threads_agree_with_one(gpu, 500)?;
    replays_keep_their_bits_and_their_memory(gpu)?;
    huge_weights_keep_their_last_rows(&gpu.stream()?)?;
    a_step_reaches_the_end_of_a_huge_parameter(&gpu.stream()?)?;
    work_goes_on_when_the_gpu_was_full(gpu)
}
