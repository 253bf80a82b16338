//! How fast a device can read and multiply.

use std::hint::black_box;

use lowbit_gpu::{In, Out, Template, kernel_args};

use super::bench::require_hardware;
use crate::cpu::Cpu;
use crate::cpu::simd::{Simd, with_simd};
use crate::kernel::template;
use crate::stream::Queue;
use crate::testing::{COLD_BYTES, Measurement, Random, time};
use crate::{DType, Format, Linear, Result, Stream, Tensor, Weight};

/// A device's ceilings, as measured.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// Bytes a second, reading memory that no cache holds.
    pub bandwidth: f64,
    /// Operations a second: on a GPU of 16-bit matrix instructions alone, on the CPU of an int8 matmul that stays in cache.
    pub rate: f64,
}

kernel_args! {
    struct LimitArgs { data: In, sink: Out, count: u32 }
}

static READ: Template = template("Read", "tools/limits/limits.cu", LimitArgs::DECL);
static MULTIPLY: Template = template("Multiply", "tools/limits/limits.cu", LimitArgs::DECL);
static WGMMA_MULTIPLY: Template = template("WgmmaMultiply", "tools/limits/wgmma_limit.cu", LimitArgs::DECL);

impl Limits {
    /// Takes about a second.
    pub fn measure(stream: &Stream) -> Result<Self> {
        require_hardware(stream)?;
        let queue = match &stream.queue {
            Queue::Cpu(cpu) => return Self::of_cpu(stream, cpu),
            Queue::Gpu(queue) => queue,
        };
        let gpu = queue.gpu();
        let bytes = 4 * COLD_BYTES;
        let sample = 1 << 20;
        // Some GPUs have no instruction for bf16.
        let dtype = if gpu.arch().wgmma { DType::Bf16 } else { DType::F16 };
        let mut data = Tensor::zeros(stream, dtype, [bytes / 2])?;
        data.view_mut()
            .narrow(0, 0..sample)?
            .copy_from_f32(stream, &Random::named("limits").gaussian(sample, dtype))?;
        let mut sink = Tensor::zeros(stream, DType::F32, [1])?;
        let mut seconds = |template: &'static Template, blocks: u32, count: usize| {
            let kernel = gpu.kernel(template, &[])?;
            let time = time(stream, 1, |_| {
                let args = LimitArgs {
                    data: data.view().input(queue),
                    sink: sink.view_mut().output(queue),
                    count: count as u32,
                };
                // SAFETY: `Read` reads `count` pieces of 16 bytes, the others less than the sample; all write one word.
                Ok(unsafe { queue.launch(&kernel, blocks.into(), &args) }?)
            })?;
            Ok::<_, crate::Error>((time, f64::from(blocks * kernel.threads() / gpu.arch().wave)))
        };
        let bandwidth = bytes as f64 / seconds(&READ, 16 * gpu.sm_count(), bytes / 16)?.0;
        // Each round, a wave of either kernel multiplies 16 rows by 64 tokens by 64 columns.
        let rounds = 2000;
        let (time, waves) =
            seconds(if gpu.arch().wgmma { &WGMMA_MULTIPLY } else { &MULTIPLY }, 2 * gpu.sm_count(), rounds)?;
        Ok(Self { bandwidth, rate: waves * (rounds * 2 * 16 * 64 * 64) as f64 / time })
    }

    fn of_cpu(stream: &Stream, cpu: &Cpu) -> Result<Self> {
        let bytes = 2 * COLD_BYTES;
        let read = read_seconds(stream, cpu, bytes)?;
        let size = 512;
        let mut random = Random::named("limits");
        let weight = Weight::quantize(stream, &random.gaussian(size * size, DType::F32), [size, size], Format::Q8_0)?;
        let x = Tensor::from_slice(stream, &random.gaussian(size * size, DType::F32), [size, size])?;
        let mut y = Tensor::zeros(stream, DType::F32, [size, size])?;
        let multiply = time(stream, 1, |_| Linear::new(&weight).run(stream, &x, &mut y))?;
        Ok(Self { bandwidth: bytes as f64 / read, rate: (2 * size.pow(3)) as f64 / multiply })
    }

    /// The least time that these limits allow a case, over the time that it took.
    pub fn share(&self, case: &Measurement) -> f64 {
        (case.bytes / self.bandwidth).max(case.operations / self.rate) / case.seconds
    }
}

/// The CPU reads fastest from huge pages, with each thread at several places at once and asking ahead.
fn read_seconds(stream: &Stream, cpu: &Cpu, bytes: usize) -> Result<f64> {
    const STREAM: usize = 1 << 20;
    let isa = cpu.isa;
    let mut memory = cpu.alloc_weight(bytes)?;
    memory.fill(1);
    time(stream, 1, |_| {
        cpu.run_chunks(&mut memory, 4 * STREAM, |_, streams| {
            with_simd!(isa, simd => {
                let mut sum = simd.word(0);
                for at in (0..STREAM).step_by(128) {
                    for lines in streams.chunks_exact(STREAM).map(|stream| &stream[at..at + 128]) {
                        simd.prefetch(lines.as_ptr().wrapping_add(2048));
                        simd.prefetch(lines.as_ptr().wrapping_add(2048 + 64));
                        sum = sum ^ simd.load_words(lines) ^ simd.load_u16(&lines[64..]);
                    }
                }
                black_box(sum);
            });
        });
        Ok(())
    })
}
