//! Launching the product on a GPU.

mod heuristics;
mod merged;
mod split_k;
mod tiling;

use super::operand::Operand;
use super::prologue::prepare::Rows;
use arrayvec::ArrayVec;
pub(crate) use heuristics::TunedTilings;
use lowbit_gpu::{Gpu, In, Out, Param, Stream, Swizzle, Template, TensorMap, kernel_args};
pub(crate) use tiling::{Problem, Routing, Tiling};

use super::prologue::gpu::staged;
use super::{Each, Part};
use crate::kernel::template;
use crate::ops::linear::prologue::producer::Production;
use crate::weight::Placed;
use crate::weight::gpu::Packed;
use crate::{DType, Input, Result, ViewMut};

kernel_args! {
    pub(crate) struct LinearArgs {
        x_map: TensorMap,
        y_map: TensorMap,
        weight: In,
        codebook: In,
        x: In,
        y: Out,
        bias: In,
        /// In bytes, as `Rows` gives them.
        x_stride: u64,
        x_row_bytes: u64,
        /// In elements.
        y_strides: [u64; 2],
        bias_stride: u64,
        /// The tokens, or with experts the routes.
        m: u32,
        n: u32,
        /// The tiles along N: of one expert, and of them all.
        row_tiles: u32,
        all_row_tiles: u32,
        /// The tiles along K.
        steps: u32,
        bias_type: u32,
        gain: f32,
        inverse_gain: f32,
        /// Whether each tile is 8 rows of gate over the same 8 of up.
        gated: u32,
        /// The next are for experts; see routes.cuh.
        ids: In,
        segments: In,
        routes: In,
        fault_word: Out,
        id_strides: [u64; 2],
        top: u32,
        /// The routes that share a row of x.
        fan_out: u32,
        experts: u32,
        fault: u32,
        /// For a part of a merged product; see merged.cuh.
        first_job: u32,
        jobs: u32,
        /// For a product whose K is split among blocks; see skinny.cu.
        partials: Out,
        slices: u32,
    }
}

static GEMM_PORTABLE: Template = template("GemmPortable", "ops/linear/gpu/gemm_portable.cu", LinearArgs::DECL);
static GEMV_TMA: Template = template("GemvTma", "ops/linear/gpu/gemv_tma.cu", LinearArgs::DECL);
static GEMM_WGMMA: Template = template("GemmWgmma", "ops/linear/gpu/gemm_wgmma.cu", LinearArgs::DECL);

/// `BiasType` in product.cuh.
fn type_code(dtype: DType) -> u32 {
    DType::FLOATS.iter().position(|&float| float == dtype).expect("the operands are floats") as u32
}

impl LinearArgs {
    /// The arguments of a product with no bias and no experts.
    pub(crate) fn new(stream: &Stream, weight: &Packed, problem: &Problem, x: &Rows, y: &ViewMut) -> Self {
        let gain = if let Operand::Float(dtype) = problem.operand { weight.gain(dtype) } else { 1.0 };
        let [tiles, codebook] = weight.inputs(stream);
        Self {
            x_map: TensorMap::NULL,
            y_map: TensorMap::NULL,
            weight: tiles,
            codebook,
            x: x.start,
            y: y.output(stream),
            bias: In::NULL,
            x_stride: x.stride as u64,
            x_row_bytes: x.bytes as u64,
            y_strides: [y.strides()[0] as u64, y.strides()[1] as u64],
            bias_stride: 0,
            m: problem.m as u32,
            n: weight.rows as u32,
            row_tiles: problem.row_tiles as u32,
            all_row_tiles: weight.row_tiles() as u32,
            steps: problem.steps as u32,
            bias_type: 0,
            gain,
            inverse_gain: gain.recip(),
            ids: In::NULL,
            segments: In::NULL,
            routes: In::NULL,
            fault_word: Out::NULL,
            id_strides: [0; 2],
            top: 0,
            fan_out: 0,
            experts: 0,
            gated: 0,
            fault: 0,
            first_job: 0,
            jobs: 0,
            partials: Out::NULL,
            slices: 0,
        }
    }
}

/// A product that is ready for a main loop.
struct Call<'a> {
    weight: &'a Packed,
    problem: Problem,
    x: Rows,
    args: LinearArgs,
}

/// If there is a `production`, `x` is its output, and the first part has a stage that will run it.
pub(super) fn run(
    stream: &Stream,
    parts: &[Part],
    x: Input,
    mut production: Option<&Production>,
    mut y: ViewMut,
) -> Result<()> {
    let kind = |part: &Part| {
        let (weight, activations, arch) = (packed(part), part.stage.activations, stream.gpu().arch());
        let (format, exact) = (weight.layout.format, part.linear.exact || !weight.can_be_rounded());
        let operand = Operand::choose(arch, format, x.view.dtype(), activations, exact);
        let tokens = if weight.fits_e4m3() { x.view.shape()[0] } else { 0 };
        (operand.for_tokens(arch, format, activations, tokens), activations)
    };
    parts
        .chunk_by(|a, b| kind(a) == kind(b))
        .try_for_each(|alike| run_alike(stream, alike, kind(&alike[0]).0, (x, production.take()), &mut y))
}

fn packed<'a>(part: &Part<'a>) -> &'a Packed {
    let Placed::Gpu(_, packed) = part.placed else { unreachable!("the device was checked") };
    packed
}

fn run_alike(
    stream: &Stream,
    parts: &[Part],
    operand: Operand,
    (x, production): (Input, Option<&Production>),
    y: &mut ViewMut,
) -> Result<()> {
    let (gpu, m) = (stream.gpu(), x.view.shape()[0]);
    let problems = Each::from_iter(
        parts.iter().map(|part| Problem { times_gate: part.times_gate, ..Problem::new(gpu, packed(part), m, operand) }),
    );
    // The other loops fill the chip with each part alone.
    let shared = (parts.len() > 1).then(|| parts[0].linear.tiling.unwrap_or_else(|| merged::choose(&problems)));
    let shared = shared.filter(|tiling| matches!(tiling, Tiling::GemmPortable { .. } | Tiling::GemvTma { .. }));
    let tilings = Each::from_iter(parts.iter().zip(&problems).map(|(part, problem)| {
        let tuned = || TunedTilings::of_process().find(gpu, packed(part), problem);
        match shared.or(part.linear.tiling).or_else(tuned).unwrap_or_else(|| problem.choose()) {
            // Its second launch knows no gate.
            Tiling::SplitK { .. } if part.times_gate => split_k::SLICE,
            tiling => tiling,
        }
    }));

    let row_tiles = problems.iter().map(|problem| problem.row_tiles).sum();
    let can_encode = production.is_none()
        && parts.iter().all(|part| part.stage.is_plain_mxfp4())
        && problems
            .iter()
            .zip(&tilings)
            .all(|(problem, &tiling)| Problem { row_tiles, ..*problem }.encodes_in_loop(tiling));
    let encoding =
        can_encode.then(|| operand.encoding(x.view.dtype()).zip(Rows::of(&x.view, x.view.input(stream)))).flatten();
    let reserved =
        problems.iter().zip(&tilings).map(|(problem, &tiling)| problem.partial_bytes(tiling)).max().unwrap_or(0);
    let (copies, scratch) = match encoding {
        Some((_, rows)) => (parts.iter().map(|_| rows).collect(), None),
        None => {
            staged(stream, (x, production), &Each::from_iter(parts.iter().map(|part| part.stage)), operand, reserved)?
        }
    };

    let call = |index: usize, y: &ViewMut| {
        let (part, x) = (&parts[index], copies[index]);
        let (weight, problem) = (packed(part), Problem { encoding: encoding.map(|(name, _)| name), ..problems[index] });
        let mut args = LinearArgs::new(stream, weight, &problem, &x, y);
        args.partials = scratch.as_ref().map_or(Out::NULL, |scratch| stream.output(scratch, 0));
        args.gated = part.linear.weight.gated.into();
        if let Some(bias) = &part.linear.bias {
            (args.bias, args.bias_stride) = (bias.input(stream), bias.strides()[0] as u64);
            args.bias_type = type_code(bias.dtype());
        }
        Call { weight, problem, x, args }
    };
    if let Some(tiling) = shared {
        let calls = parts.iter().enumerate().map(|(index, part)| Ok(call(index, &part.columns(y)?)));
        // SAFETY: the arguments describe the checked operands.
        return unsafe { merged::launch(stream, &calls.collect::<Result<Each<_>>>()?, y.dtype(), tiling) };
    }
    parts.iter().zip(tilings).enumerate().try_for_each(|(index, (part, tiling))| {
        let y = part.columns(y)?;
        let call = call(index, &y);
        // SAFETY: as above, and the scratch was sized for any slices.
        unsafe {
            match tiling {
                Tiling::SplitK { slices } => split_k::launch(stream, call, &y, slices),
                _ => launch(stream, call.weight, &call.problem, tiling, &call.x, &y, call.args),
            }
        }
    })
}

/// Runs a main loop.
///
/// # Safety
/// `args` began as [`LinearArgs::new`] of the other arguments. Any bias has `n` elements, and with experts the ids and
/// tables lead only to rows that `x` and `y` have.
pub(crate) unsafe fn launch(
    stream: &Stream,
    weight: &Packed,
    problem: &Problem,
    tiling: Tiling,
    x: &Rows,
    y: &ViewMut,
    mut args: LinearArgs,
) -> Result<()> {
    let (gpu, is_plain) = (stream.gpu(), problem.routing.is_none() && args.gated == 0 && !problem.times_gate);
    let jobs = match problem.routing {
        Some(_) => "Routed",
        None if is_plain => "Unrouted",
        None if problem.times_gate => "TimesGate",
        None => "Gated",
    };
    let mut params = ArrayVec::<Param, 12>::new();
    params.extend([problem.decoder(weight), problem.arithmetic(), y.dtype().into(), jobs.into()]);
    params.extend(problem.numbers(tiling));
    args.x_map = x.map_for(gpu, problem, tiling)?;
    let template = match tiling {
        Tiling::GemmPortable { .. } => &GEMM_PORTABLE,
        Tiling::SplitK { .. } => unreachable!("it has a launch of its own, and experts never take it"),
        Tiling::GemvTma { .. } => &GEMV_TMA,
        Tiling::GemmWgmma { tokens, warpgroups, cluster } => {
            let can_stage = is_plain && cluster == 1 && y.dtype().size() == 2;
            let staged = Rows::of(&y.view(), args.y.into()).filter(|_| can_stage);
            if let Some(y) = &staged {
                args.y_map = y.tensor_map(gpu, 2, [64, Tiling::box_tokens(tokens)], Swizzle::Bytes128)?;
            }
            params.push(if staged.is_some() { "Exit::STAGED" } else { "Exit::DIRECT" }.into());
            params.extend(problem.prefill_slots(tokens, warpgroups, staged.is_some()).map(Param::from));
            &GEMM_WGMMA
        }
    };
    let kernel = gpu.kernel(template, &params)?;
    // SAFETY: the kernels read the weight's whole tiles, and `x_row_bytes` of x's rows with any tail that their operand
    // has. They write `y` within `m` by `n`.
    Ok(unsafe { stream.launch(&kernel, problem.blocks(tiling) as u64, &args) }?)
}

impl Rows {
    /// How a main loop of this tiling copies them, if it does so by tensor copies.
    pub fn map_for(&self, gpu: &Gpu, problem: &Problem, tiling: Tiling) -> Result<TensorMap> {
        match tiling {
            Tiling::GemmPortable { .. } | Tiling::SplitK { .. } => Ok(TensorMap::NULL),
            // Filling a row with zeros takes a tensor copy longer than reading it would.
            Tiling::GemvTma { tokens, .. } => {
                self.tensor_map(gpu, 8, [problem.decode_line() / 8, tokens.min(problem.m)], Swizzle::None)
            }
            Tiling::GemmWgmma { tokens, .. } => self.tensor_map(gpu, 2, [64, tokens], Swizzle::Bytes128),
        }
    }
}
