use lowbit_gpu::{Arch, Param, Stream, Template, kernel_args};

use super::{Axis, Gemm};
use crate::kernel::elements::device::{DeviceWalk, Divisor, Operand};
use crate::kernel::{VECTOR_BYTES, template};
use crate::{DType, Result};

kernel_args! {
    struct WindowAxis { places: Divisor, taps: u32, origin: i32, stride: i32, dilation: i32, len: u32, steps: [u64; 3] }

    /// a or b. Its lines are the rows or the columns.
    struct Side { values: Operand, lines: u64, line_step: u64, channel_step: u64 }

    struct GemmArgs {
        sides: [Side; 2],
        /// Its step, like the bias's, is between columns.
        out: Operand,
        bias: Operand,
        out_image_step: u64,
        relu: u32,
        /// Whether rows are nearer to each other in the output than columns are.
        down: u32,
        channels: u32,
        /// The stretches of k.
        stretches: u32,
        axes: [WindowAxis; 2],
        /// The two fastest dimensions of the grid.
        grid: [Divisor; 2],
        batches: DeviceWalk,
    }
}

static TILED: Template = template("TiledGemm", "ops/tensor/gemm/tiled.cu", GemmArgs::DECL);
static WGMMA: Template = template("TiledGemm", "ops/tensor/gemm/tiled_wgmma.cu", GemmArgs::DECL);
static DIRECT: Template = template("DirectGemm", "ops/tensor/gemm/direct.cu", GemmArgs::DECL);

/// A tile's line in shared memory: its bytes of k, and those with its padding.
const STRETCH_BYTES: usize = 64;
const LINE_BYTES: usize = 80;
const WGMMA_STRETCH_BYTES: usize = 128;

/// With so few columns and so short a k, a tile would be nearly empty, as in a depthwise convolution.
const MAX_DIRECT_COLUMNS: usize = 4;
const MAX_DIRECT_DEPTH: usize = 256;
/// A GPU that allows a block more shared memory than this also has asynchronous copies.
const SMALL_SHARED_BYTES: usize = 64 << 10;
const MIN_STAGES: usize = 2;
const MAX_STAGES: usize = 4;

struct Tiling {
    template: &'static Template,
    accumulators: &'static str,
    /// The rows and the columns of a block.
    tile: [usize; 2],
    stages: usize,
    stretch_bytes: usize,
}

impl Tiling {
    /// The largest that still gives every SM a block. The GEMM `is_regular` if both sides are whole chunks along k.
    fn choose(arch: &Arch, sms: usize, dtype: DType, [batches, rows, columns]: [usize; 3], is_regular: bool) -> Self {
        let uses_matrix_cores = dtype.size() == 2 && arch.matrix_cores;
        let blocks = |[height, width]: [usize; 2]| rows.div_ceil(height) * columns.div_ceil(width) * batches;

        if arch.wgmma && uses_matrix_cores && is_regular && rows > 128 {
            for tile @ [height, width] in [[256, 128], [256, 64]] {
                // These are so much faster that half a tile's columns, and half the SMs, will do.
                if 2 * columns > width && 2 * blocks(tile) >= sms {
                    let stretch_bytes = WGMMA_STRETCH_BYTES;
                    let stages = arch.shared_per_block / ((height + width) * stretch_bytes);
                    return Self { template: &WGMMA, accumulators: "WgmmaAccumulators", tile, stages, stretch_bytes };
                }
            }
        }

        // The largest tile needs the registers of a wide wave, or of a GPU with asynchronous copies.
        let is_roomy = uses_matrix_cores && (arch.wave == 64 || arch.shared_per_block > SMALL_SHARED_BYTES);
        let fills_gpu = |tile| rows > 64 && blocks(tile) >= sms;
        let tile @ [height, width] = if is_roomy && columns > 64 && fills_gpu([128, 128]) {
            [128, 128]
        } else if dtype != DType::F64 && fills_gpu([128, 64]) {
            [128, 64]
        } else {
            [64, 64]
        };
        let in_half_an_sm = arch.shared_per_sm / 2 / ((height + width) * LINE_BYTES);
        let stages = if is_roomy { in_half_an_sm.clamp(MIN_STAGES, MAX_STAGES) } else { MIN_STAGES };
        let accumulators = if uses_matrix_cores { "MatrixAccumulators" } else { "ScalarAccumulators" };
        Self { template: &TILED, accumulators, tile, stages, stretch_bytes: STRETCH_BYTES }
    }
}

pub(super) fn run(stream: &Stream, gemm: Gemm) -> Result<()> {
    let gpu = stream.gpu();
    let dtype = gemm.a.dtype();
    let out_type = gemm.out.dtype();
    let rows = gemm.rows();
    let columns = gemm.columns.0;
    let batches = gemm.batches.count();
    let (mut args, along) = arguments(stream, &gemm);
    let (kernel, blocks) = if columns <= MAX_DIRECT_COLUMNS && gemm.taps() * gemm.channels.0 <= MAX_DIRECT_DEPTH {
        let kernel = gpu.kernel(&DIRECT, &[dtype.into(), out_type.into()])?;
        let blocks = (rows * columns * batches).div_ceil(kernel.threads() as usize);
        args.grid = if args.down != 0 { [rows, columns] } else { [columns, batches] }.map(Divisor::new);
        (kernel, blocks)
    } else {
        let items = VECTOR_BYTES / dtype.size();
        let ends = |side: usize| if along[side] { gemm.channels.0 } else { args.sides[side].lines as usize };
        let whole = (0..2).all(|side| args.sides[side].values.aligned != 0 && ends(side).is_multiple_of(items));
        let is_regular = whole && along == [true; 2];
        let Tiling { template, accumulators, tile: [height, width], stages, stretch_bytes } =
            Tiling::choose(gpu.arch(), gpu.sm_count() as usize, dtype, [batches, rows, columns], is_regular);
        let numbers = [dtype.into(), out_type.into(), height.into(), width.into(), stages.into(), accumulators.into()];
        let flags = [along[0], along[1], gemm.axes.is_some(), whole].map(Param::from);
        let grid = [columns.div_ceil(width), rows.div_ceil(height)];
        let depth = gemm.taps() * gemm.channels.0.next_multiple_of(items);
        args.grid = grid.map(Divisor::new);
        args.stretches = (depth * dtype.size()).div_ceil(stretch_bytes) as u32;
        (gpu.kernel(template, &[&numbers[..], &flags].concat())?, grid[0] * grid[1] * batches)
    };
    // SAFETY: the kernel touches the matmul's indices, which lie inside its views.
    Ok(unsafe { stream.launch(&kernel, blocks as u64, &args) }?)
}

/// Also says of each side whether it is loaded along k.
fn arguments(stream: &Stream, gemm: &Gemm) -> (GemmArgs, [bool; 2]) {
    let Gemm { a, b, epilogue, ref out, batches, images: (_, images), columns: (count, columns), channels, .. } = *gemm;
    let axes = gemm.axes();
    let size = a.dtype().size();
    let lines = [gemm.rows(), count];
    // All the steps of an operand but those between its lines and its channels.
    let others = |operand: usize| {
        let batches = Vec::from_iter(batches.dims().iter().map(|(_, strides)| strides[operand]));
        batches.into_iter().chain(axes.map(|axis| axis.steps[operand]))
    };
    let line_steps = [images[0], columns[0]];
    let along = [0, 1].map(|side| gemm.axes.is_some() || channels.1[side] == 1 || channels.1[side] < line_steps[side]);
    let sides = [0, 1].map(|side| {
        let line_step = line_steps[side];
        let channel_step = channels.1[side];
        let (step, across) = if along[side] { (channel_step, line_step) } else { (line_step, channel_step) };
        let values =
            Operand::input(stream, [a, b][side]).in_vectors(VECTOR_BYTES / size, step, others(side).chain([across]));
        Side { values, lines: lines[side] as u64, line_step: line_step as u64, channel_step: channel_step as u64 }
    });
    let row_step = if gemm.axes.is_some() { axes[1].steps[2] } else { images[1] };
    let column_step = if count > 1 { columns[1] } else { batches.steps()[2] };
    let args = GemmArgs {
        sides,
        out: Operand::output(stream, out).in_vectors(8, columns[1], others(2).chain([images[1]])),
        bias: Operand { step: columns[2] as u64, ..Operand::optional(stream, epilogue.bias) },
        out_image_step: images[1] as u64,
        relu: epilogue.relu.into(),
        down: (row_step < column_step).into(),
        channels: channels.0 as u32,
        stretches: 0,
        axes: axes.map(|Axis { places, taps, origin, stride, dilation, len, steps }| WindowAxis {
            places: Divisor::new(places),
            taps: taps as u32,
            origin: origin as i32,
            stride: stride as i32,
            dilation: dilation as i32,
            len: len as u32,
            steps: steps.map(|step| step as u64),
        }),
        grid: [Divisor::new(1); 2],
        batches: batches.on_device(1),
    };
    (args, along)
}
