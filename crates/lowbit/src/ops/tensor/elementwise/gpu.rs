use lowbit_gpu::{Out, Stream, Template, kernel_args};

use super::{Call, Function, Source, transpose};
use crate::Result;
use crate::error::Fault;
use crate::kernel::elements::device::{DeviceWalk, FEW, Operand};
use crate::kernel::{VECTOR_BYTES, template};

kernel_args! {
    struct MapArgs { operands: [Operand; 4], scalars: [u64; 2], fault_word: Out, fault: u32, function: u32, walk: DeviceWalk }
}

static MAP: Template = template("Map", "ops/tensor/elementwise/map.cu", MapArgs::DECL);

/// Enough that each thread keeps the memory busy.
const ELEMENTS_PER_THREAD: usize = 8;

pub(super) fn run(stream: &Stream, Call { map, compute, inputs, out, walk }: Call) -> Result<()> {
    let mut operands = [Operand::ABSENT; 4];
    let mut largest = out.dtype().size();
    operands[0] = Operand::output(stream, &out);
    for (index, source) in inputs.into_iter().enumerate() {
        match source {
            Some(Source::Named(_, view)) => {
                operands[index + 1] = Operand::input(stream, view);
                largest = largest.max(view.dtype().size());
            }
            Some(Source::Output) => operands[index + 1] = operands[0],
            None => {}
        }
    }
    let known = walk.count() >= FEW;
    let line = VECTOR_BYTES / largest;
    let pair = walk.of([0, 1]);
    if known
        && map.function == Function::Copy
        && let Some(dim) = transpose::input_rows(&pair)
    {
        return transpose::run(stream, [operands[0], operands[1]], &pair, dim, compute, line);
    }
    let in_lines = known && walk.row_len() >= line && operands[0].along(&walk, 0, line).aligned != 0;
    let width = if in_lines { line } else { 1 };
    let max_vectors = if in_lines { 2 } else { 4 };
    let vectors = if known { (ELEMENTS_PER_THREAD / width).clamp(1, max_vectors) } else { 1 };

    let [o, a, b, c] = operands.map(|operand| operand.param(known));
    let function = if known { map.function.device_name() } else { "Function::Any" };
    let params = [function.into(), compute.into(), width.into(), vectors.into(), o, a, b, c];
    let kernel = stream.gpu().kernel(&MAP, &params)?;
    let args = MapArgs {
        operands: std::array::from_fn(|index| operands[index].along(&walk, index, width)),
        scalars: map.scalars.map(|scalar| scalar.bits(compute)),
        fault_word: stream.fault_word(),
        fault: Fault::Divisor as u32,
        function: map.function as u32,
        walk: walk.on_device(width),
    };
    let blocks = args.walk.count.div_ceil(u64::from(kernel.threads()) * vectors as u64);
    // SAFETY: the kernel touches the elements of the walk, which was made from these views.
    Ok(unsafe { stream.launch(&kernel, blocks, &args) }?)
}
