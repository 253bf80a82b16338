//! The linear op on a GPU: a call becomes [`Problem`]s, those a [`Plan`], and that a prologue and main loops.

mod args;
mod heuristics;
mod launch;
mod plan;
mod problem;
mod requantize;
// They need the simulator.
#[cfg(all(test, feature = "diagnostics", target_arch = "x86_64"))]
mod tests;
mod tiling;

pub(crate) use args::LinearArgs;
use args::NormArgs;
pub(crate) use heuristics::{TunedTilings, gains_by_folding_a_norm};
use launch::launch_together;
pub(crate) use launch::{Call, Epilogue};
use lowbit_gpu::{Param, Stream};
pub(crate) use plan::Launch;
use plan::{Launches, Plan};
pub(crate) use problem::{Problem, Routing};
pub(crate) use tiling::Tiling;

use super::operand::Operand;
use super::prologue::gpu::{produce, run_prologues};
use super::prologue::prepare::Rows;
use super::prologue::producer::Production;
use super::{Each, Part};
use crate::weight::Placed;
use crate::weight::gpu::Packed;
use crate::{Activations, Gate, Input, Result, ViewMut};

/// If there is a `production`, it has yet to run, and `x` is its output.
pub(super) fn run(
    stream: &Stream,
    parts: &[Part],
    x: Input,
    mut production: Option<&Production>,
    mut y: ViewMut,
) -> Result<()> {
    let operand = |part: &Part| operand_of(stream, part, x);
    let are_alike = |a: &Part, b: &Part| a.prologue.activations == b.prologue.activations && operand(a) == operand(b);
    for alike in parts.chunk_by(are_alike) {
        run_alike(stream, alike, operand(&alike[0]), x, production.take(), &mut y)?;
    }
    Ok(())
}

fn operand_of(stream: &Stream, part: &Part, x: Input) -> Operand {
    let arch = stream.gpu().arch();
    let weight = packed(part);
    let (format, activations) = (weight.layout.format, part.prologue.activations);
    let exact = part.linear.exact || !weight.can_be_rounded();
    let m = x.view.shape()[0];
    let allows_8_bits = match activations {
        Activations::Int8Hadamard => part.linear.rotation.is_none(),
        _ => weight.fits_e4m3(),
    };
    if allows_8_bits {
        Operand::for_dense(arch, format, (x.view.dtype(), activations), exact, [m, weight.columns])
    } else {
        Operand::choose(arch, format, x.view.dtype(), activations, exact, m)
    }
}

fn packed<'a>(part: &Part<'a>) -> &'a Packed {
    let Placed::Gpu(_, packed) = part.placed else { unreachable!("the device was checked") };
    packed
}

fn epilogue_of(part: &Part) -> Epilogue {
    match part.gate {
        Gate::SwiGlu if part.times_gate => Epilogue::SwiGluInPlace,
        Gate::SwiGlu if part.linear.weight.gated => Epilogue::SwiGlu,
        _ if part.times_gate => Epilogue::AnyGluInPlace,
        _ if part.linear.weight.gated => Epilogue::AnyGlu,
        _ => Epilogue::WithBias,
    }
}

/// `y` is the part's own columns.
fn problem_of(stream: &Stream, part: &Part, operand: Operand, y: &ViewMut) -> Problem {
    let is_aligned = Rows::of(&y.view(), y.output(stream).into()).is_some();
    Problem {
        times_gate: part.times_gate,
        y_suits_tma: is_aligned && y.dtype().size() == 2 && !part.times_gate,
        ..Problem::new(stream.gpu(), packed(part), y.shape()[0], operand)
    }
}

/// Runs parts that take the same kind of activations and the same arithmetic.
fn run_alike(
    stream: &Stream,
    parts: &[Part],
    operand: Operand,
    x: Input,
    mut production: Option<&Production>,
    y: &mut ViewMut,
) -> Result<()> {
    let mut problems = Each::new();
    for part in parts {
        problems.push(problem_of(stream, part, operand, &part.columns(y)?));
    }
    let tuned = |index: usize| TunedTilings::of_process().find(stream.gpu(), packed(&parts[index]), &problems[index]);
    let plan =
        Plan::new(&problems, parts[0].linear.tiling, |index| parts[index].linear.tiling.or_else(|| tuned(index)));

    let aligned_x = Rows::of(&x.view, x.view.input(stream));
    let takes_x_as_it_is = aligned_x.is_some()
        && operand == Operand::Float(x.view.dtype())
        && parts.iter().all(|part| !part.prologue.is_needed);
    let norm =
        production.filter(|_| plan.can_fold_norm && takes_x_as_it_is).and_then(|norm| NormArgs::of(stream, norm));
    if norm.is_none()
        && let Some(alone) = production.take_if(|_| !parts[0].prologue.can_fuse())
    {
        produce(stream, alone)?;
    }

    let only_encodes = production.is_none() && parts.iter().all(|part| part.prologue.only_encodes(operand));
    let (arithmetic, inputs, scratch) = if let Some(rows) = aligned_x.filter(|_| norm.is_some()) {
        (Param::Applied("Normed", x.view.dtype().name()), parts.iter().map(|_| rows).collect(), None)
    } else if plan.encodes_in_loop
        && only_encodes
        && let Some(encoding) = operand.encoding(x.view.dtype())
        && let Some(rows) = aligned_x
    {
        let scratch = (plan.partial_bytes > 0).then(|| stream.scratch(plan.partial_bytes)).transpose()?;
        (encoding, parts.iter().map(|_| rows).collect(), scratch)
    } else {
        let prologues = Each::from_iter(parts.iter().map(|part| part.prologue));
        let reserved = plan.partial_bytes.max(plan.requantized_bytes);
        let (inputs, scratch) = run_prologues(stream, x, production, &prologues, operand, reserved)?;
        (operand.into(), inputs, scratch)
    };

    let call = |index: usize, y: &ViewMut| {
        let part = &parts[index];
        let problem = problems[index];
        let x = inputs[index];
        let mut args = LinearArgs::new(stream, packed(part), &problem, &x, y);
        args.gated = part.linear.weight.gated.into();
        args.gate = part.gate.into();
        args.norm = norm.unwrap_or(args.norm);
        if let Some(scratch) = &scratch {
            args.partials = stream.output(scratch, 0);
        }
        if let Some(bias) = part.linear.bias {
            args.set_bias(stream, bias);
        }
        Call { weight: packed(part), problem, arithmetic, epilogue: epilogue_of(part), x, args }
    };
    let (launch, work_tiles) = match &plan.launches {
        Launches::Separate(launches) => {
            for (index, launch) in launches.iter().enumerate() {
                let y = parts[index].columns(y)?;
                let mut call = call(index, &y);
                if operand == Operand::HadamardInt8 {
                    let copy = stream.output(scratch.as_ref().expect("bytes were reserved"), 0);
                    // SAFETY: the scratch begins with the plan's bytes.
                    unsafe { requantize::launch(stream, call.weight, &call.problem, copy) }?;
                    call.args.weight = copy.into();
                }
                // SAFETY: the arguments describe the checked operands, and the scratch begins with the plan's bytes.
                unsafe { call.launch(stream, launch, &y) }?;
            }
            return Ok(());
        }
        Launches::Merged(launch, work_tiles) => (launch, Some(&work_tiles[..])),
        Launches::Paired(launch) => (launch, None),
    };
    let mut calls = Each::new();
    for (index, part) in parts.iter().enumerate() {
        calls.push(call(index, &part.columns(y)?));
    }
    // SAFETY: the arguments describe the checked operands.
    unsafe { launch_together(stream, &calls, y.dtype(), launch, work_tiles) }
}
