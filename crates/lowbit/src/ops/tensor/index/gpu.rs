use lowbit_gpu::{In, Out, Stream, Template, kernel_args};

use super::{Action, Call, Route, distinct_rows, sort_call};
use crate::error::Fault;
use crate::kernel::elements::device::{DeviceWalk, Divisor, FEW, Operand};
use crate::kernel::{VECTOR_BYTES, template};
use crate::ops::tensor::sort::{self, Size};
use crate::{DType, Result, View, ViewMut};

kernel_args! {
    struct IndexArgs {
        near: Operand,
        ids: Operand,
        far: Operand,
        order: In,
        steps: [u64; 3],
        count: Divisor,
        bound: u64,
        fault_word: Out,
        fault: u32,
        walk: DeviceWalk,
    }
}

static INDEX: Template = template("Index", "ops/tensor/index/index.cu", IndexArgs::DECL);

pub(super) fn run(stream: &Stream, call: Call) -> Result<()> {
    if call.action == Action::Gather {
        return launch(stream, &call, None);
    }
    let rows = distinct_rows(call.ids, call.dim)?;
    let size = Size::of(rows, rows.shape().len() - 1);
    let scratch = stream.scratch(sort::gpu::room(size) + rows.layout.count() * size_of::<u32>())?;
    let mut order = ViewMut::in_buffer(&scratch, sort::gpu::room(size), DType::U32, rows.shape())?;
    sort::gpu::run(stream, sort_call(rows, &mut order), size, &scratch)?;
    launch(stream, &call, Some(order.view()))
}

fn launch(stream: &Stream, call: &Call, order: Option<View>) -> Result<()> {
    let Route { walk, steps, count, bound } = call.route(order)?;
    let [near, far] = call.near_and_far();
    let line = VECTOR_BYTES / near.dtype().size().max(far.dtype().size());
    // The elements of a vector share their index.
    let in_lines = walk.count() >= FEW && walk.row_len() >= line && walk.steps() == [1, 0, 1, 0];
    let width = if in_lines { line } else { 1 };
    let operand = |view, index: usize| {
        let strides = walk.dims()[1..].iter().map(|(_, strides)| strides[index]).chain([steps[index]]);
        Operand::input(stream, view).in_vectors(width, walk.steps()[index], strides)
    };
    let near = operand(near, 0);
    let ids = operand(call.ids, 1);
    let far = operand(far, 2);
    let action = match call.action {
        Action::Gather => "Action::Gather",
        Action::Scatter => "Action::Scatter",
        Action::Add => "Action::Add",
    };
    let params = [action.into(), call.compute_type().into(), width.into(), near.param(in_lines), far.param(in_lines)];
    let kernel = stream.gpu().kernel(&INDEX, &params)?;
    let args = IndexArgs {
        near,
        ids,
        far,
        order: Operand::optional(stream, order).data,
        steps: steps.map(|step| step as u64),
        count: Divisor::new(count),
        bound: bound as u64,
        fault_word: stream.fault_word(),
        fault: Fault::Index as u32,
        walk: walk.on_device(width),
    };
    // SAFETY: the kernel touches the elements of the walk, which was made from these views, at indices below `bound`.
    Ok(unsafe { stream.launch(&kernel, args.walk.count.div_ceil(kernel.threads().into()), &args) }?)
}
