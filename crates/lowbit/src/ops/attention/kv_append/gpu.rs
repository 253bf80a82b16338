use lowbit_gpu::{Stream, Template, kernel_args};

use super::rope::MAX_PAIRS;
use super::write::MAX_ENCODED;
use super::{Part, Pass, step};
use crate::Result;
use crate::error::Fault;
use crate::kernel::strided::Strided;
use crate::kernel::template;
use crate::ops::attention::position::Bounded;

kernel_args! {
    struct PartArgs {
        x: Strided,
        out: Strided,
        weight: Strided,
        heads: u32,
        normalised: u32,
        rotated: u32,
        cached: u32,
        epsilon: f32,
    }

    struct KvAppendArgs {
        parts: [PartArgs; 3],
        position: Bounded,
        slot: Bounded,
        page_len: u64,
        cos: Strided,
        sin: Strided,
        factors: Strided,
        /// The first pair's frequency and the ratio of each to the one before, as the bits of f64s.
        frequency: u64,
        ratio: u64,
        magnitude: f32,
        position_step: u32,
        slot_step: u32,
        has_signed_slots: u32,
        heads: u32,
        heads_per_block: u32,
        d: u32,
        pairs: u32,
        pair_steps: [u32; 2],
    }
}

static KV_APPEND: Template = template("KvAppend", "ops/attention/kv_append/kv_append.cu", KvAppendArgs::DECL);

/// Blocks that keep an SM's memory pipeline full.
const BLOCKS_PER_SM: usize = 8;

fn part_args(stream: &Stream, part: &Part) -> PartArgs {
    PartArgs {
        x: Strided::input(stream, part.x.unwrap_or(part.out.view())),
        out: Strided::output(stream, &part.out),
        weight: Strided::optional(stream, part.norm.and_then(|norm| norm.weight)),
        heads: part.out.shape()[2] as u32,
        normalised: part.norm.is_some().into(),
        rotated: part.rotated.into(),
        cached: part.cached.into(),
        epsilon: part.norm.map_or(0.0, |norm| norm.epsilon),
    }
}

pub(super) fn run(stream: &Stream, pass: Pass) -> Result<()> {
    let gpu = stream.gpu();
    let heads = pass.heads();
    let d = pass.d;
    let kernel = gpu.kernel(&KV_APPEND, &[MAX_PAIRS.into(), MAX_ENCODED.into()])?;
    // Few tokens get a wave for each head. Many get one block each, and work out their angles once.
    let wanted = (BLOCKS_PER_SM * gpu.sm_count() as usize).div_ceil(pass.tokens);
    let heads_per_block = heads.div_ceil(wanted).next_multiple_of((kernel.threads() / gpu.arch().wave) as usize);

    let rope = pass.rope.filter(|rope| rope.pairs(d) > 0);
    let [first, second] = [0, 1].map(|pair| rope.map_or(1.0, |rope| rope.frequency(d, pair)));
    let table = rope.and_then(|rope| rope.table);
    let [cos, sin] = table.map_or([Strided::ABSENT; 2], |table| table.map(|view| Strided::input(stream, view)));
    let slots = pass.slots.unwrap_or(pass.position);
    let args = KvAppendArgs {
        // The kernel never counts past the last part, so any will do for those that are missing.
        parts: std::array::from_fn(|i| part_args(stream, pass.parts.get(i).unwrap_or(&pass.parts[0]))),
        position: pass.position.bounded(stream, pass.position_limit(), Fault::Position),
        slot: slots.bounded(stream, pass.limit, Fault::Slot),
        page_len: pass.parts[0].out.shape()[1] as u64,
        cos,
        sin,
        factors: Strided::optional(stream, rope.and_then(|rope| rope.factors)),
        frequency: first.to_bits(),
        ratio: (second / first).to_bits(),
        magnitude: rope.map_or(1.0, |rope| rope.magnitude),
        position_step: step(pass.position) as u32,
        slot_step: step(slots) as u32,
        has_signed_slots: pass.has_signed_slots().into(),
        heads: heads as u32,
        heads_per_block: heads_per_block as u32,
        d: d as u32,
        pairs: rope.map_or(0, |rope| rope.pairs(d) as u32),
        pair_steps: rope.map_or([0; 2], |rope| rope.pairing.steps(rope.pairs(d)).map(|step| step as u32)),
    };
    // SAFETY: the kernel touches `d` of each part's heads, in the rows of its tokens or of slots below the limit,
    // which is the caches' capacity. The pairs are within `d` and `MAX_PAIRS`, and an encoded head within
    // `MAX_ENCODED`. A table has a row of those pairs for each position below the limit.
    Ok(unsafe { stream.launch(&kernel, (pass.tokens * heads.div_ceil(heads_per_block)) as u64, &args) }?)
}
