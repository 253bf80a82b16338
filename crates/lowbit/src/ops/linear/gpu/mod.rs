//! Launching the product on a GPU.

mod choice;
mod prepare;
mod tiling;

use lowbit_gpu::{In, Out, Source, Stream, Swizzle, Template, TensorMap, kernel_args, source};
pub(crate) use prepare::Operand;
use prepare::{Rows, prepare};
pub(crate) use tiling::{Problem, Tiling};

use super::Operands;
use crate::weight::gpu::{DECODERS, Packed};
use crate::{DType, Format, Result};

kernel_args! {
    struct LinearArgs {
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
        m: u32,
        n: u32,
        row_tiles: u32,
        /// The tiles along K.
        steps: u32,
        bias_type: u32,
        gain: f32,
        inverse_gain: f32,
    }
}

const INT8: Source = source!("int8.cuh");

macro_rules! main_loop {
    ($name:literal, $($file:literal),+) => {
        Template {
            name: $name,
            sources: &[DECODERS, INT8, source!("arithmetic.cuh"), source!("product.cuh"), $(source!($file)),+],
            args: LinearArgs::DECL,
        }
    };
}
static PORTABLE: Template = main_loop!("Portable", "portable.cu");
static HOPPER_DECODE: Template = main_loop!("HopperDecode", "pipeline.cuh", "hopper_decode.cu");
static HOPPER_PREFILL: Template = main_loop!("HopperPrefill", "pipeline.cuh", "hopper_prefill.cu");

impl Operand {
    pub(crate) fn choose(format: Format, x: DType, int8: bool) -> Self {
        match (x, format) {
            _ if int8 => Self::Int8,
            (DType::F32, Format::F32) => Self::Float(DType::F32),
            // Only bf16 has f32's range.
            (DType::F32, _) => Self::Float(DType::Bf16),
            _ => Self::Float(x),
        }
    }
}

/// `BiasType` in product.cuh.
fn type_code(dtype: DType) -> u32 {
    DType::FLOATS.iter().position(|&float| float == dtype).expect("the operands are floats") as u32
}

pub(super) fn run(stream: &Stream, weight: &Packed, operands: Operands, tiling: Option<Tiling>) -> Result<()> {
    let (Operands { x, y, bias, int8 }, gpu) = (operands, stream.gpu());
    let (m, operand) = (x.shape()[0], Operand::choose(weight.layout.format, x.dtype(), int8));
    let problem = Problem::new(gpu, weight, m, operand);
    let tiling = tiling.unwrap_or_else(|| problem.choose());
    let x = prepare(stream, x, operand)?;
    let gain = if let Operand::Float(dtype) = operand { weight.gain(dtype) } else { 1.0 };
    let [tiles, codebook] = weight.inputs(stream);
    let mut args = LinearArgs {
        x_map: TensorMap::NULL,
        y_map: TensorMap::NULL,
        weight: tiles,
        codebook,
        x: x.start,
        y: y.output(stream),
        bias: bias.map_or(In::NULL, |bias| bias.input(stream)),
        x_stride: x.stride as u64,
        x_row_bytes: x.bytes as u64,
        y_strides: [y.strides()[0] as u64, y.strides()[1] as u64],
        bias_stride: bias.map_or(0, |bias| bias.strides()[0] as u64),
        m: m as u32,
        n: weight.rows as u32,
        row_tiles: problem.row_tiles as u32,
        steps: problem.steps as u32,
        bias_type: bias.map_or(0, |bias| type_code(bias.dtype())),
        gain,
        inverse_gain: gain.recip(),
    };

    let (format, x_type, y_type) = (weight.layout.decoder.into(), operand.into(), y.dtype().into());
    let kernel = match tiling {
        Tiling::Portable { tokens, tiles, row_waves, k_split } => {
            let [a, b, c, d] = [tokens, tiles, row_waves, k_split].map(Into::into);
            gpu.kernel(&PORTABLE, &[format, x_type, y_type, a, b, c, d])?
        }
        Tiling::Decode { tokens, tiles, row_waves, k_split, cluster, slots: [w_slots, x_slots] } => {
            args.x_map = x.tensor_map(gpu, 8, [problem.decode_line() / 8, tokens], Swizzle::None)?;
            let [a, b, c, d, e, f, g] = [tokens, tiles, row_waves, k_split, cluster, w_slots, x_slots].map(Into::into);
            gpu.kernel(&HOPPER_DECODE, &[format, x_type, y_type, a, b, c, d, e, f, g])?
        }
        Tiling::Prefill { tokens, warpgroups, cluster } => {
            args.x_map = x.tensor_map(gpu, 2, [64, tokens], Swizzle::Bytes128)?;
            let staged = Rows::of(&y.view(), args.y.into()).filter(|_| cluster == 1 && y.dtype().size() == 2);
            if let Some(y) = &staged {
                args.y_map = y.tensor_map(gpu, 2, [64, tokens.min(64)], Swizzle::Bytes128)?;
            }
            let exit = if staged.is_some() { "Exit::STAGED" } else { "Exit::DIRECT" }.into();
            let [w_slots, x_slots] = problem.prefill_slots(tokens, warpgroups, cluster);
            let [a, b, c, d, e] = [tokens, warpgroups, cluster, w_slots, x_slots].map(Into::into);
            gpu.kernel(&HOPPER_PREFILL, &[format, x_type, y_type, a, b, c, exit, d, e])?
        }
    };
    // SAFETY: the kernels read the weight's whole tiles and `x_row_bytes` of `m` rows, and write `y` within `m` by `n`.
    Ok(unsafe { stream.launch(&kernel, problem.blocks(tiling) as u64, &args) }?)
}
