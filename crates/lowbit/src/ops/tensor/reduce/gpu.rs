use lowbit_gpu::{In, Out, Param, Stream, Template, kernel_args};

use super::{Call, Reduce};
use crate::kernel::elements::device::{DeviceWalk, FEW, Operand};
use crate::kernel::elements::walk::Walk;
use crate::kernel::{VECTOR_BYTES, template};
use crate::{DType, Result};

kernel_args! {
    struct ReduceArgs {
        x: Operand,
        out: Operand,
        /// The places that go with `x` and with `out`, where those are partial results.
        places_in: In,
        places_out: Out,
        /// The bits of an f64.
        divisor: u64,
        piece_len: u64,
        pieces: u32,
        lanes: u32,
        lane_step: u32,
        kept: DeviceWalk,
        over: DeviceWalk,
    }

    struct BothArgs { first: ReduceArgs, second: ReduceArgs, first_blocks: u32 }
}

static REDUCE: Template = template("Reduce", "ops/tensor/reduce/reduce.cu", ReduceArgs::DECL);
static BOTH: Template = template("ReduceBoth", "ops/tensor/reduce/both.cu", BothArgs::DECL);

const THREADS: usize = 256;
/// The blocks that fit on an SM at once, when vectors lie along a result's elements and when across results.
const BLOCKS_PER_SM_ALONG: usize = 5;
const BLOCKS_PER_SM_ACROSS: usize = 4;
/// Fewer pieces would not pay for the second launch.
const MIN_PIECES: usize = 3;
/// The most elements in a vector.
const MAX_WIDTH: usize = 8;
/// The vectors that a thread should have, to pay for joining its result with others.
const VECTORS_PER_THREAD: usize = 8;
/// The neighbouring threads that should read neighbouring memory: across results, and along one result's elements.
const COALESCED_ACROSS: usize = 32;
const COALESCED_ALONG: usize = 8;

/// One launch's view of a reduction.
#[derive(Clone, Copy)]
struct Pass {
    reduce: Reduce,
    compute: DType,
    x: Operand,
    out: Operand,
    kept: Walk<2>,
    over: Walk<1>,
    /// What the sum is divided by.
    divisor: usize,
}

/// How a pass is cut up. reduce.cu explains the terms.
struct Plan {
    known: bool,
    across: bool,
    width: usize,
    lanes: usize,
    /// Blocks for each piece.
    blocks: usize,
    vectors: usize,
}

/// A reduction that is ready to launch.
pub(super) struct Reduction {
    pass: Pass,
    plan: Plan,
    /// The bytes of an element of x.
    size: usize,
    pieces: usize,
}

impl Reduction {
    pub fn new(stream: &Stream, Call { reduce, x, out, kept, over }: Call) -> Self {
        let compute = reduce.compute_type(x.dtype(), out.dtype());
        let size = x.dtype().size();
        let divisor = if reduce == Reduce::Mean { over.count() } else { 1 };
        let x = Operand::input(stream, x);
        let out = Operand::output(stream, &out);
        let pass = Pass { reduce, compute, x, out, kept, over, divisor };
        let plan = pass.plan(size, kept.count() * over.count() >= FEW);
        let blocks_per_sm = if plan.across { BLOCKS_PER_SM_ACROSS } else { BLOCKS_PER_SM_ALONG };
        let to_fill_gpu = blocks_per_sm * stream.gpu().sm_count() as usize / plan.blocks;
        let pieces = to_fill_gpu.min(plan.vectors / (plan.lanes * VECTORS_PER_THREAD / 2));
        Self { pass, plan, size, pieces: if pieces >= MIN_PIECES { pieces } else { 1 } }
    }
}

/// Two reductions of one kind and the same types, which share a launch unless one is cut into pieces.
pub(super) fn run_both(stream: &Stream, reductions: [Reduction; 2]) -> Result<()> {
    if reductions.iter().any(|reduction| reduction.pieces > 1) {
        return reductions.into_iter().try_for_each(|reduction| run(stream, reduction));
    }
    let [params, more] = reductions.each_ref().map(|reduction| reduction.pass.params(&reduction.plan));
    let [first, second] =
        reductions.each_ref().map(|reduction| reduction.pass.args(&reduction.plan, 1, (In::NULL, Out::NULL)));
    let [blocks, more_blocks] = reductions.map(|reduction| reduction.plan.blocks);
    let kernel = stream.gpu().kernel(&BOTH, &[&params, &more[2..]].concat())?;
    let args = BothArgs { first, second, first_blocks: blocks as u32 };
    // SAFETY: each block does what it would in its own reduction's launch.
    Ok(unsafe { stream.launch(&kernel, (blocks + more_blocks) as u64, &args) }?)
}

pub(super) fn run(stream: &Stream, Reduction { pass, plan, size, pieces }: Reduction) -> Result<()> {
    let Pass { compute, kept, .. } = pass;
    if pieces == 1 {
        return pass.launch(stream, &plan, 1, (In::NULL, Out::NULL));
    }

    // Each result's pieces lie side by side, and the results in the order of the walk.
    let mut dims = kept.dims().to_vec();
    let mut partials = pieces;
    let mut firsts = dims.clone();
    for ((size, second), (_, first)) in dims.iter_mut().zip(&mut firsts) {
        first[1] = partials;
        second[0] = partials;
        partials *= *size;
    }
    let [first, second] = [firsts, dims].map(|dims| Walk::new(dims.into_iter().rev()));
    let scratch = stream.scratch(partials * (compute.size() + size_of::<u32>()))?;
    let values = Operand::new(stream.output(&scratch, 0), compute);
    let places = stream.output(&scratch, partials * compute.size());
    let first = Pass { out: values, kept: first, divisor: 1, ..pass };
    first.launch(stream, &first.plan(size, plan.known), pieces, (In::NULL, places))?;
    let x = Operand::new(stream.input(&scratch, 0), compute);
    let second = Pass { x, kept: second, over: Walk::new([(pieces, [1])].into_iter()), ..pass };
    second.launch(stream, &second.plan(compute.size(), false), 1, (places.into(), Out::NULL))
}

impl Pass {
    fn plan(&self, size: usize, known: bool) -> Plan {
        let Self { kept, over, .. } = self;
        let across = over.count() == 1 || kept.row_len() > 1 && kept.steps()[0] < over.steps()[0];
        let line = (VECTOR_BYTES / size).min(MAX_WIDTH);
        let in_lines = known && (if across { kept.row_len() } else { over.row_len() }) >= line;
        let width = if in_lines && self.input(across, line).aligned != 0 { line } else { 1 };
        let (results, vectors) = self.walks(across, width);
        let (results, vectors) = (results.count as usize, vectors.count as usize);
        let useful = vectors.div_ceil(if known { VECTORS_PER_THREAD } else { 1 }).next_power_of_two();
        let lanes = if across {
            useful.min(THREADS / results.next_power_of_two().min(COALESCED_ACROSS))
        } else {
            useful.max(vectors.next_power_of_two().min(COALESCED_ALONG)).min(THREADS)
        };
        Plan { known, across, width, lanes, blocks: results.div_ceil(THREADS / lanes), vectors }
    }

    fn input(&self, across: bool, width: usize) -> Operand {
        let kept = self.kept.dims().iter().map(|(_, strides)| strides[0]).skip(across.into());
        let over = self.over.dims().iter().map(|(_, strides)| strides[0]).skip((!across).into());
        self.x.in_vectors(width, if across { self.kept.steps()[0] } else { self.over.steps()[0] }, kept.chain(over))
    }

    fn walks(&self, across: bool, width: usize) -> (DeviceWalk, DeviceWalk) {
        (self.kept.on_device(if across { width } else { 1 }), self.over.on_device(if across { 1 } else { width }))
    }

    fn launch(&self, stream: &Stream, plan: &Plan, pieces: usize, places: (In, Out)) -> Result<()> {
        let kernel = stream.gpu().kernel(&REDUCE, &self.params(plan))?;
        let args = self.args(plan, pieces, places);
        // SAFETY: the kernel reads the elements of both walks, and writes `pieces` for each of `kept`. The walks were
        // made from the views, or from the scratch memory's size.
        Ok(unsafe { stream.launch(&kernel, (plan.blocks * pieces) as u64, &args) }?)
    }

    fn params(&self, &Plan { known, across, width, .. }: &Plan) -> [Param; 5] {
        let name = match self.reduce {
            Reduce::Sum | Reduce::Mean => "Reduction::Sum",
            Reduce::Min => "Reduction::Min",
            Reduce::Max => "Reduction::Max",
            Reduce::AbsMax => "Reduction::AbsMax",
            Reduce::ArgMin => "Reduction::ArgMin",
            Reduce::ArgMax => "Reduction::ArgMax",
        };
        [name.into(), self.compute.into(), self.x.param(known), width.into(), (across && width > 1).into()]
    }

    fn args(&self, plan: &Plan, pieces: usize, (places_in, places_out): (In, Out)) -> ReduceArgs {
        let &Plan { across, width, lanes, vectors, .. } = plan;
        let (kept, over) = self.walks(across, width);
        ReduceArgs {
            x: self.input(across, width),
            out: Operand { step: self.kept.steps()[1] as u64, ..self.out },
            places_in,
            places_out,
            divisor: (self.divisor as f64).to_bits(),
            piece_len: vectors.div_ceil(pieces).next_multiple_of(lanes) as u64,
            pieces: pieces as u32,
            lanes: lanes as u32,
            lane_step: if across { THREADS / lanes } else { 1 } as u32,
            kept,
            over,
        }
    }
}
