//! Carrying out a plan's launches.

use arrayvec::ArrayVec;
use lowbit_gpu::{Gpu, Param, Stream, Swizzle, Template, TensorMap};

use super::args::{LinearArgs, MergedArgs};
use super::{Launch, Problem, Tiling};
use crate::kernel::template;
use crate::ops::linear::MAX_PARTS;
use crate::ops::linear::operand::Operand;
use crate::ops::linear::prologue::prepare::Rows;
use crate::weight::gpu::Packed;
use crate::{DType, Result, ViewMut};

static GEMM_PORTABLE: Template = template("GemmPortable", "ops/linear/gpu/gemm_portable.cu", LinearArgs::DECL);
static GEMV_TMA: Template = template("GemvTma", "ops/linear/gpu/gemv_tma.cu", LinearArgs::DECL);
static GEMM_WGMMA: Template = template("GemmWgmma", "ops/linear/gpu/gemm_wgmma.cu", LinearArgs::DECL);
static MERGED_PORTABLE: Template = template("MergedPortable", "ops/linear/gpu/merged_portable.cu", MergedArgs::DECL);
static PAIRED_PORTABLE: Template = template("PairedPortable", "ops/linear/gpu/merged_portable.cu", MergedArgs::DECL);
static MERGED_GEMV: Template = template("MergedGemv", "ops/linear/gpu/merged_gemv.cu", MergedArgs::DECL);
static PAIRED_GEMV: Template = template("PairedGemv", "ops/linear/gpu/merged_gemv.cu", MergedArgs::DECL);

type Params = ArrayVec<Param, 16>;

/// What a main loop does with its accumulators. epilogue.cuh defines each.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Epilogue {
    WithBias,
    SwiGlu,
    SwiGluInPlace,
    OptionalSwiGlu,
    AnyGlu,
    AnyGluInPlace,
    AnyExperts,
}

impl Epilogue {
    /// Whether each two rows of the weight always give one output.
    pub fn is_interleaved(self) -> bool {
        matches!(self, Self::SwiGlu | Self::AnyGlu)
    }

    /// In device code, for outputs of this type.
    fn param(self, output: DType) -> Param {
        let name = match self {
            Self::WithBias => "WithBias",
            Self::SwiGlu => "SwiGlu",
            Self::SwiGluInPlace => "SwiGluInPlace",
            Self::OptionalSwiGlu => "OptionalSwiGlu",
            Self::AnyGlu => "AnyGlu",
            Self::AnyGluInPlace => "AnyGluInPlace",
            Self::AnyExperts => "AnyExperts",
        };
        Param::Applied(name, output.name())
    }
}

/// A matmul that is ready for a main loop.
pub(crate) struct Call<'a> {
    pub weight: &'a Packed,
    pub problem: Problem,
    /// The problem's operand in device code, or what takes its place if the main loop encodes the activations.
    pub arithmetic: Param,
    pub epilogue: Epilogue,
    pub x: Rows,
    pub args: LinearArgs,
}

impl Call<'_> {
    /// # Safety
    /// `args` began as [`LinearArgs::new`] of the other fields and `y`, and `launch` is for the problem. Any bias has `n`
    /// elements, for each expert and each of its projections. With experts, the ids and tables lead only to rows that `x`
    /// and `y` have, and with stream-K, `partials` has the plan's bytes. A norm is one that the plan can fold, whose
    /// operands have x's shape, and x may then be written. With Hadamard activations, `weight` is the requantized copy.
    pub unsafe fn launch(&self, stream: &Stream, launch: &Launch, y: &ViewMut) -> Result<()> {
        let gpu = stream.gpu();
        let mut args = LinearArgs { x_map: self.x_map(gpu, launch.tiling)?, ..self.args };
        let template = match launch.tiling {
            Tiling::GemmPortable(_) | Tiling::SplitK { .. } => &GEMM_PORTABLE,
            Tiling::GemvTma(_) => &GEMV_TMA,
            Tiling::GemmWgmma(tiling) => {
                if self.problem.stores_by_tma(tiling) {
                    let rows = Rows::of(&y.view(), args.y.into()).expect("the problem says that y suits TMA");
                    args.y_map = if self.epilogue.is_interleaved() {
                        rows.tensor_map(gpu, 2, [32, tiling.box_tokens()], Swizzle::Bytes64)?
                    } else {
                        rows.swizzled_map(gpu, tiling.box_tokens())?
                    };
                }
                &GEMM_WGMMA
            }
        };
        let mut scheduler = if self.problem.routing.is_some() { "ExpertTiles" } else { "DenseTiles" };
        if let Some(stream_k) = launch.stream_k {
            scheduler = "StreamedTiles";
            args.counters = stream.counters()?;
            args.whole_tiles = stream_k.whole_tiles as u32;
            args.share = stream_k.share as u32;
        }
        let mut params = Params::new();
        params.extend([self.decoder(), self.arithmetic, self.epilogue.param(y.dtype()), scheduler.into()]);
        params.extend(launch.params.iter().copied());
        let kernel = gpu.kernel(template, &params)?;
        // SAFETY: the kernels read the weight's whole tiles, and `x_row_bytes` of x's rows with any tail that their operand
        // has. They write `y` within `m` by `n`, and with stream-K the plan's partial results and a counter for each wave of a
        // shared work tile, of which `Problem::stream_k` allows no more than the stream has.
        Ok(unsafe { stream.launch(&kernel, launch.blocks as u64, &args) }?)
    }

    /// The weight's decoder, in device code.
    fn decoder(&self) -> Param {
        Param::from(match self.problem.operand {
            Operand::Mxfp4 if self.problem.arch.wave == 64 => "Mxfp4Blocks",
            Operand::HadamardInt8 => "Requantized",
            _ => self.weight.layout.decoder,
        })
    }

    /// How TMA copies the activations for this tiling, if it does.
    fn x_map(&self, gpu: &Gpu, tiling: Tiling) -> Result<TensorMap> {
        // A box is at most 256 elements wide, so a line is copied in the widest.
        const ELEMENT_BYTES: usize = 8;
        match tiling {
            Tiling::GemmPortable(_) | Tiling::SplitK { .. } => Ok(TensorMap::NULL),
            Tiling::GemvTma(gemv) => {
                // TMA takes longer to fill a missing row with zeros than to read one.
                let tile = [self.problem.gemv_line_bytes() / ELEMENT_BYTES, gemv.tokens.min(self.problem.m)];
                self.x.tensor_map(gpu, ELEMENT_BYTES, tile, Swizzle::None)
            }
            Tiling::GemmWgmma(wgmma) => self.x.swizzled_map(gpu, wgmma.tokens / self.problem.token_sharers(wgmma)),
        }
    }
}

/// Runs the calls in one launch. Each has a run of so many `work_tiles`; without those they are a gate and an up
/// projection, and a block takes both.
///
/// # Safety
/// As for [`Call::launch`], of each of two or more calls. `launch` and `work_tiles` are their plan's.
pub(super) unsafe fn launch_together(
    stream: &Stream,
    calls: &[Call],
    output: DType,
    launch: &Launch,
    work_tiles: Option<&[usize]>,
) -> Result<()> {
    let gpu = stream.gpu();
    let mut args = MergedArgs { parts: [calls[0].args; MAX_PARTS] };
    for (part, call) in args.parts.iter_mut().zip(calls) {
        *part = LinearArgs { x_map: call.x_map(gpu, launch.tiling)?, ..call.args };
    }

    let is_gemv = matches!(launch.tiling, Tiling::GemvTma(_));
    let mut params = Params::new();
    let template = if let Some(work_tiles) = work_tiles {
        let mut first = 0;
        for (part, &count) in args.parts.iter_mut().zip(work_tiles) {
            part.first_work_tile = first;
            part.work_tiles = count as u32;
            first += count as u32;
        }
        params.push(calls.len().into());
        // The kernel always names three formats, so the last may be repeated.
        params.extend((0..MAX_PARTS).map(|index| calls[index.min(calls.len() - 1)].decoder()));
        params.extend([calls[0].arithmetic, output.into()]);
        if is_gemv { &MERGED_GEMV } else { &MERGED_PORTABLE }
    } else {
        params.extend(calls.iter().map(Call::decoder));
        params.extend([calls[0].arithmetic, calls[1].epilogue.param(output)]);
        if is_gemv { &PAIRED_GEMV } else { &PAIRED_PORTABLE }
    };
    params.extend(launch.params.iter().copied());
    let kernel = gpu.kernel(template, &params)?;
    // SAFETY: each block does what it would in its part's own launch, or in the two of a pair, which have one shape.
    Ok(unsafe { stream.launch(&kernel, launch.blocks as u64, &args) }?)
}
