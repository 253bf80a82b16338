//! Launching the product on a GPU.

mod candidates;
mod choice;
mod prepare;
mod tiling;
mod tuning;

use lowbit_gpu::{In, Out, Source, Stream, Swizzle, Template, TensorMap, kernel_args, source};
pub(crate) use prepare::{Operand, Rows, prepare};
pub(crate) use tiling::{Problem, Routing, Tiling};
pub(crate) use tuning::Tunings;

use super::Operands;
use crate::weight::gpu::{DECODERS, Packed};
use crate::{DType, Result, ViewMut};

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
        /// The rest is for experts; see routes.cuh.
        ids: In,
        segments: In,
        routes: In,
        fault_word: Out,
        id_strides: [u64; 2],
        top: u32,
        /// The routes that share a row of x.
        fan_out: u32,
        experts: u32,
        gated: u32,
        fault: u32,
    }
}

const INT8: Source = source!("int8.cuh");
pub(crate) const ROUTES: Source = source!("routes.cuh");

macro_rules! main_loop {
    ($name:literal, $($file:literal),+) => {
        Template {
            name: $name,
            sources: &[
                DECODERS,
                INT8,
                ROUTES,
                source!("arithmetic.cuh"),
                source!("product.cuh"),
                source!("jobs.cuh"),
                $(source!($file)),+
            ],
            args: LinearArgs::DECL,
        }
    };
}
static PORTABLE: Template = main_loop!("Portable", "portable.cu");
static HOPPER_DECODE: Template = main_loop!("HopperDecode", "../../ring.cuh", "pipeline.cuh", "hopper_decode.cu");
static HOPPER_PREFILL: Template = main_loop!("HopperPrefill", "../../ring.cuh", "pipeline.cuh", "hopper_prefill.cu");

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
        }
    }
}

pub(super) fn run(stream: &Stream, weight: &Packed, operands: Operands, tiling: Option<Tiling>) -> Result<()> {
    let Operands { x, y, bias, int8, exact } = operands;
    let operand = Operand::choose(weight.layout.format, x.view.dtype(), int8, exact || !weight.can_be_rounded());
    let problem = Problem::new(stream.gpu(), weight, y.shape()[0], operand);
    let (x, _scratch) = Rows::prepared(stream, x, operand, 0)?;
    let mut args = LinearArgs::new(stream, weight, &problem, &x, &y);
    if let Some(bias) = bias {
        (args.bias, args.bias_stride) = (bias.input(stream), bias.strides()[0] as u64);
        args.bias_type = type_code(bias.dtype());
    }
    let tuned = || Tunings::of_process().find(stream.gpu(), weight, &problem);
    let tiling = tiling.or_else(tuned).unwrap_or_else(|| problem.choose());
    // SAFETY: the arguments describe the checked operands.
    unsafe { launch(stream, weight, &problem, tiling, &x, &y, args) }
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
    let (gpu, is_dense) = (stream.gpu(), problem.routing.is_none());
    let (format, x_type, y_type) = (weight.layout.decoder.into(), problem.operand.into(), y.dtype().into());
    let jobs = if is_dense { "Unrouted" } else { "Routed" }.into();
    let kernel = match tiling {
        Tiling::Portable { tokens, tiles, row_waves, k_split } => {
            let [a, b, c, d] = [tokens, tiles, row_waves, k_split].map(Into::into);
            gpu.kernel(&PORTABLE, &[format, x_type, y_type, jobs, a, b, c, d])?
        }
        Tiling::Decode { tokens, tiles, row_waves, k_split, cluster, slots: [w_slots, x_slots] } => {
            args.x_map = x.tensor_map(gpu, 8, [problem.decode_line() / 8, tokens], Swizzle::None)?;
            let [a, b, c, d, e, f, g] = [tokens, tiles, row_waves, k_split, cluster, w_slots, x_slots].map(Into::into);
            let copies = problem.codebook_copies().into();
            gpu.kernel(&HOPPER_DECODE, &[format, x_type, y_type, jobs, a, b, c, d, e, f, g, copies])?
        }
        Tiling::Prefill { tokens, warpgroups, cluster } => {
            args.x_map = x.tensor_map(gpu, 2, [64, tokens], Swizzle::Bytes128)?;
            let can_stage = is_dense && cluster == 1 && y.dtype().size() == 2;
            let staged = Rows::of(&y.view(), args.y.into()).filter(|_| can_stage);
            if let Some(y) = &staged {
                args.y_map = y.tensor_map(gpu, 2, [64, tokens.min(64)], Swizzle::Bytes128)?;
            }
            let exit = if staged.is_some() { "Exit::STAGED" } else { "Exit::DIRECT" }.into();
            let [w_slots, x_slots] = problem.prefill_slots(tokens, warpgroups, staged.is_some());
            let [a, b, c, d, e] = [tokens, warpgroups, cluster, w_slots, x_slots].map(Into::into);
            gpu.kernel(&HOPPER_PREFILL, &[format, x_type, y_type, jobs, a, b, c, exit, d, e])?
        }
    };
    // SAFETY: the kernels read the weight's whole tiles and `x_row_bytes` of x's rows, and write `y` within `m` by `n`.
    Ok(unsafe { stream.launch(&kernel, problem.blocks(tiling) as u64, &args) }?)
}
