//! On a GPU the linear op's main loops do the work, after a launch that groups many routes by expert.

use lowbit_gpu::{In, Out, Scratch, Stream, Template, kernel_args};

use super::Operands;
use super::plan::{Grouping, Plan};
use crate::error::Fault;
use crate::kernel::template;
use crate::ops::linear::gpu::{Call, Epilogue, LinearArgs, Problem, Routing, Tiling};
use crate::ops::linear::operand::Operand;
use crate::ops::linear::prologue::Prologue;
use crate::ops::linear::prologue::gpu::run_prologues;
use crate::ops::linear::prologue::prepare::Rows;
use crate::weight::MAX_EXPERTS;
use crate::weight::gpu::{Packed, TILE_ROWS};
use crate::{Experts, Gate, Result, View};

kernel_args! {
    struct GroupArgs {
        ids: In,
        x: In,
        segments: Out,
        routes: Out,
        sorted: Out,
        fault_word: Out,
        x_stride: u64,
        row_bytes: u64,
        id_strides: [u64; 2],
        m: u32,
        top: u32,
        fan_out: u32,
        experts: u32,
        segment_tokens: u32,
        /// The routes that a block places.
        share: u32,
        fault: u32,
    }
}

static GROUP: Template = template("Group", "ops/moe/experts/group.cu", GroupArgs::DECL);

pub(super) fn problem(stream: &Stream, weight: &Packed, experts: &Experts, ids: View, operand: Operand) -> Problem {
    let routing = Some(Routing { experts: experts.count(), top: ids.shape()[1] });
    let dense = Problem::new(stream.gpu(), weight, ids.layout.count(), operand);
    Problem { routing, row_tiles: experts.stride / TILE_ROWS, ..dense }
}

pub(super) fn run(
    stream: &Stream,
    weight: &Packed,
    operands: Operands,
    prologue: Prologue,
    tiling: Option<Tiling>,
) -> Result<()> {
    let Operands { experts, bias, gate, x, ids, y, fan_out, skips_absent } = operands;
    let exact = !weight.can_be_rounded();
    let (arch, rows) = (stream.gpu().arch(), x.view.shape()[0]);
    let operand = Operand::choose(arch, experts.format(), x.view.dtype(), prologue.activations, exact, rows);
    let problem = problem(stream, weight, experts, ids, operand);
    let plan = Plan::new(&problem, experts.columns(), tiling);

    let reserved = plan.grouping.as_ref().map_or(0, |grouping| grouping.scratch_bytes);
    let (arithmetic, x, scratch) = if operand == Operand::Int8
        && problem.encodes_in_loop(plan.gemm.tiling)
        && prologue.only_encodes(operand)
        && let Some(encoding) = operand.encoding(x.view.dtype())
        && let Some(rows) = Rows::of(&x.view, x.view.input(stream))
    {
        (encoding, rows, None)
    } else {
        let (inputs, scratch) = run_prologues(stream, x, None, &[prologue], operand, reserved)?;
        (operand.into(), inputs[0], scratch)
    };
    let mut args = LinearArgs {
        n: experts.rows() as u32,
        gated: experts.gated.into(),
        gate: gate.into(),
        ids: ids.input(stream),
        fault_word: stream.fault_word(),
        id_strides: [ids.strides()[0] as u64, ids.strides()[1] as u64],
        top: ids.shape()[1] as u32,
        fan_out: fan_out as u32,
        experts: experts.count() as u32,
        fault: if skips_absent { 0 } else { Fault::Expert as u32 },
        ..LinearArgs::new(stream, weight, &problem, &x, &y)
    };
    if let Some(bias) = bias {
        args.set_bias(stream, bias);
    }
    let epilogue = if bias.is_none() && gate == Gate::SwiGlu { Epilogue::OptionalSwiGlu } else { Epilogue::AnyExperts };
    let mut call = Call { weight, problem, arithmetic, epilogue, x, args };
    if let Some(grouping) = &plan.grouping {
        let scratch = scratch.as_ref().expect("bytes were reserved");
        // SAFETY: the call describes the checked operands, and the scratch begins with the grouping's bytes.
        unsafe { group(stream, &mut call, grouping, plan.gemm.tiling.tokens(), scratch) }?;
    }
    // SAFETY: the arguments describe the checked operands, and the tables that `Group` made for this tiling.
    unsafe { call.launch(stream, &plan.gemm, &y) }
}

/// Sorts the routes and their rows of x by expert, and points the call at the results.
///
/// # Safety
/// The call's arguments describe its operands, `grouping` is for its problem and for segments of so many tokens, and
/// `scratch` has its bytes.
unsafe fn group(
    stream: &Stream,
    call: &mut Call,
    grouping: &Grouping,
    segment_tokens: usize,
    scratch: &Scratch,
) -> Result<()> {
    let LinearArgs { ids, x, fault_word, x_stride, x_row_bytes, id_strides, m, top, fan_out, experts, fault, .. } =
        call.args;
    let segments = stream.output(scratch, 0);
    let routes = stream.output(scratch, grouping.routes_offset);
    let sorted = stream.output(scratch, grouping.rows_offset);
    let args = GroupArgs {
        ids,
        x,
        segments,
        routes,
        sorted,
        fault_word,
        x_stride,
        row_bytes: x_row_bytes,
        id_strides,
        m,
        top,
        fan_out,
        experts,
        segment_tokens: segment_tokens as u32,
        share: grouping.routes_per_block as u32,
        fault,
    };
    let kernel = stream.gpu().kernel(&GROUP, &[MAX_EXPERTS.into()])?;
    // SAFETY: the kernel reads `ids` and `x` within their shapes, and writes at most `problem.segments` segments and `m`
    // routes and rows.
    unsafe { stream.launch(&kernel, grouping.blocks as u64, &args) }?;

    call.x = Rows { start: sorted.into(), count: call.problem.m, stride: call.x.bytes, bytes: call.x.bytes };
    call.args = LinearArgs {
        x: sorted.into(),
        x_stride: x_row_bytes,
        segments: segments.into(),
        routes: routes.into(),
        ..call.args
    };
    Ok(())
}
