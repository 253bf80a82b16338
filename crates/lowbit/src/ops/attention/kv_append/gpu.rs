use lowbit_gpu::{Param, Stream, Template, kernel_args};

use super::rope::MAX_PAIRS;
use super::write::MAX_ENCODED;
use super::{Pairing, Part, Pass, step};
use crate::Result;
use crate::error::Fault;
use crate::kernel::strided::{CHUNK, Strided};
use crate::kernel::template;
use crate::ops::attention::position::Bounded;

kernel_args! {
    pub(crate) struct PartArgs {
        x: Strided,
        out: Strided,
        weight: Strided,
        heads: u32,
        normalised: u32,
        rotated: u32,
        cached: u32,
        epsilon: f32,
    }

    pub(crate) struct KvAppendArgs {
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
        /// The waves that it takes to give each of a token's heads its threads.
        waves: u32,
        waves_per_block: u32,
        d: u32,
        pairs: u32,
        pair_steps: [u32; 2],
    }
}

static KV_APPEND: Template = template("KvAppend", "ops/attention/kv_append/kv_append.cu", KvAppendArgs::DECL);
static KV_APPEND_VECTORS: Template =
    template("KvAppendVectors", "ops/attention/kv_append/kv_append_vectors.cu", KvAppendArgs::DECL);

/// The channels that a thread of `KvAppendVectors` takes, and the most threads for a head, which every wave has.
pub(crate) const THREAD_CHANNELS: usize = 2 * CHUNK;
const MAX_LANES: usize = 32;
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

/// A pass that `KvAppendVectors` can take, or another kernel with head_share.cuh.
pub(crate) struct VectorPass {
    pub args: KvAppendArgs,
    /// The types of the heads and of the norms' weights.
    pub types: [Param; 2],
    /// Whether RoPE pairs a head's halves.
    pub in_halves: bool,
}

impl VectorPass {
    pub(super) fn of(stream: &Stream, pass: &Pass) -> Option<Self> {
        let (args, d) = (arguments(stream, pass), pass.d);
        let is_whole = d.is_multiple_of(THREAD_CHANNELS) && (args.pairs as usize).is_multiple_of(CHUNK);
        let heads = Strided::common_type(args.parts.map(|part| [part.x, part.out]).as_flattened())?;
        let weights = Strided::common_type(&args.parts.map(|part| part.weight))?;
        let in_halves = args.pairs > 0 && pass.rope.is_some_and(|rope| rope.pairing == Pairing::HalfSplit);
        (is_whole && d <= MAX_LANES * THREAD_CHANNELS).then_some(Self { args, types: [heads, weights], in_halves })
    }
}

pub(super) fn run(stream: &Stream, pass: Pass) -> Result<()> {
    let gpu = stream.gpu();
    let wave = gpu.arch().wave as usize;
    let (kernel, mut args, waves, waves_per_block);
    if let Some(vectors) = VectorPass::of(stream, &pass) {
        let lanes = (pass.d / THREAD_CHANNELS).next_power_of_two();
        let [heads, weights] = vectors.types;
        kernel = gpu.kernel(&KV_APPEND_VECTORS, &[heads, weights, lanes.into(), vectors.in_halves.into()])?;
        args = vectors.args;
        waves = pass.parts.iter().map(|part| part.out.shape()[2].div_ceil(wave / lanes)).sum();
        waves_per_block = kernel.threads() as usize / wave;
    } else {
        kernel = gpu.kernel(&KV_APPEND, &[MAX_PAIRS.into(), MAX_ENCODED.into()])?;
        args = arguments(stream, &pass);
        waves = pass.heads();
        // Few tokens get a wave for each head. Many get one block each, and work out their angles once.
        let wanted = (BLOCKS_PER_SM * gpu.sm_count() as usize).div_ceil(pass.tokens);
        waves_per_block = waves.div_ceil(wanted).next_multiple_of(kernel.threads() as usize / wave);
    }
    args.waves = waves as u32;
    args.waves_per_block = waves_per_block as u32;
    // SAFETY: the kernel touches `d` of each part's heads, in the rows of its tokens or of slots below the limit,
    // which is the caches' capacity. The pairs are within `d` and `MAX_PAIRS`, and an encoded head within
    // `MAX_ENCODED`. A table has a row of those pairs for each position below the limit.
    Ok(unsafe { stream.launch(&kernel, (pass.tokens * waves.div_ceil(waves_per_block)) as u64, &args) }?)
}

/// All but the counts of waves, which depend on the kernel.
fn arguments(stream: &Stream, pass: &Pass) -> KvAppendArgs {
    let d = pass.d;
    let rope = pass.rope.filter(|rope| rope.pairs(d) > 0);
    let pairs = rope.map_or(0, |rope| rope.pairs(d));
    let [first, second] = [0, 1].map(|pair| rope.map_or(1.0, |rope| rope.frequency(d, pair)));
    let table = rope.and_then(|rope| rope.table);
    let [cos, sin] = table.map_or([Strided::ABSENT; 2], |table| table.map(|view| Strided::input(stream, view)));
    let slots = pass.slots.unwrap_or(pass.position);
    KvAppendArgs {
        // The kernels never count past the last part, so any will do for those that are missing.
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
        waves: 0,
        waves_per_block: 0,
        d: d as u32,
        pairs: pairs as u32,
        pair_steps: rope.map_or([0; 2], |rope| rope.pairing.steps(pairs).map(|step| step as u32)),
    }
}
