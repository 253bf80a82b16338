use super::gpu::problem;
use crate::ops::linear::bench::{sampled_bound, sampled_error, tilings};
use crate::ops::linear::operand::Operand;
use crate::testing::{COLD_BYTES, Measurement, Options, Random, Report, on_all_cores, or, poison, time};
use crate::weight::Placed;
use crate::{ExpertLinear, Experts, Format, Result, Stream, Tensor, TensorData};

/// The mixture of Qwen3-30B-A3B.
const COUNT: usize = 128;
const TOP: usize = 8;
const SHAPE: [usize; 2] = [768, 2048];

/// Each token goes to experts drawn at random. The time of grouping the tokens is included.
pub(crate) fn experts(stream: &Stream, options: &Options, report: Report) -> Result<()> {
    let mut random = Random::named("experts");
    let dtype = options.dtype();
    for &[n, k] in or(&options.shapes, &[SHAPE]) {
        for &format in or(&options.formats, &[Format::Q4K]) {
            format.row_bytes(k)?;
            let blocks = random.encoded(format, COUNT * n * k, 0.02)?;
            let data = TensorData::new("experts", format, &[COUNT, n, k], &blocks)?;
            let expert_bytes = blocks.len() / COUNT;
            let copies = (0..COLD_BYTES.div_ceil(blocks.len()).min(16)).map(|_| Experts::load(stream, data));
            let copies = copies.collect::<Result<Vec<_>>>()?;
            let activations = options.activations.resolve(stream, format);
            let op = |copy: usize, tiling| ExpertLinear { activations, tiling, ..ExpertLinear::new(&copies[copy]) };

            for &m in or(&options.tokens, &[1, 8, 64, 512, 4096]) {
                let (ids, sets) = routings(&mut random, m);
                let device_ids = Tensor::from_slice(stream, &ids, [sets, m, TOP])?;
                let x = Tensor::from_f32(stream, dtype, &random.gaussian(m * k, dtype), [m, k])?;
                let new_y = |stream: &Stream| Tensor::zeros(stream, dtype, [m, TOP, n]);
                let set = |set: usize| device_ids.view().select(0, set);
                let problem = match copies[0].stack.on(stream, "bench")? {
                    Placed::Cpu(..) => None,
                    Placed::Gpu(queue, packed) => {
                        let operand = Operand::choose(queue.gpu().arch(), format, dtype, activations, false, m);
                        Some(problem(queue, packed, &copies[0], set(0)?, operand))
                    }
                };
                let tilings = tilings(problem, None, options);
                on_all_cores(stream, &tilings, |stream, &tiling| {
                    op(0, tiling).run(stream, &x, set(0)?, &mut new_y(stream)?)
                })?;

                let mut y = new_y(stream)?;
                let first_ids = &ids[..m * TOP];
                let busy = (0..COUNT as u32).filter(|expert| first_ids.contains(expert)).count();
                for tiling in tilings {
                    let call = |i: usize, y: &mut Tensor| {
                        op(i % copies.len(), tiling).run(stream, &x, set(i / copies.len())?, y)
                    };
                    let seconds = time(stream, copies.len() * sets, |i| call(i, &mut y))?;
                    poison(stream, y.view_mut().reshape([m * TOP, n])?)?;
                    call(0, &mut y)?;
                    let error = sampled_error(stream, format, y.view().reshape([m * TOP, n])?, |route| {
                        Ok((x.view().select(0, route / TOP)?, &blocks[ids[route] as usize * expert_bytes..]))
                    })?;
                    let flow = report(Measurement {
                        op: "moe_linear",
                        format,
                        activations,
                        shape: [m, n, k],
                        tiling: tiling.map(|tiling| tiling.to_string()),
                        seconds,
                        error,
                        bound: sampled_bound(format, (dtype, activations), m * TOP * n),
                        bytes: (busy * expert_bytes + dtype.size() * m * (TOP * n + k)) as f64,
                        operations: 2.0 * (m * TOP * n * k) as f64,
                    });
                    if flow.is_break() {
                        return Ok(());
                    }
                }
            }
        }
    }
    Ok(())
}

/// Ids for `m` tokens, in as many sets as it takes calls to go round all the experts, and that number.
fn routings(random: &mut Random, m: usize) -> (Vec<u32>, usize) {
    let sets = COUNT.div_ceil(m * TOP);
    let mut deck = Vec::from_iter(0..COUNT as u32);
    let mut ids = Vec::new();
    for token in 0..sets * m {
        // One token's calls share no expert, so that none finds its weights in a cache.
        let dealt = if m == 1 { token * TOP } else { 0 };
        for i in dealt..dealt + TOP {
            deck.swap(i, i + random.below(COUNT - i));
            ids.push(deck[i]);
        }
    }
    (ids, sets)
}
