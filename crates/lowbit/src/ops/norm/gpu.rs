use lowbit_gpu::{Stream, Template, kernel_args};

use super::{Norm, Operands};
use crate::Result;
use crate::kernel::strided::Strided;
use crate::kernel::team::TeamRows;
use crate::kernel::template;

kernel_args! {
    struct NormalizeArgs {
        x: Strided,
        /// The residual or the gate.
        second: Strided,
        y: Strided,
        weight: Strided,
        bias: Strided,
        rows: TeamRows,
        centred: u32,
        sigmoid_gate: u32,
        epsilon: f32,
    }
}

static NORMALIZE: Template = template("Normalize", "ops/norm/normalize.cu", NormalizeArgs::DECL);

pub(super) fn run(stream: &Stream, norm: &Norm, Operands { x, residual, gate, y }: Operands) -> Result<()> {
    let adds = residual.is_some();
    let args = NormalizeArgs {
        x: Strided::input(stream, x.unwrap_or(y.view())),
        second: residual.map_or(Strided::optional(stream, gate), |residual| Strided::output(stream, &residual)),
        y: Strided::output(stream, &y),
        weight: Strided::optional(stream, norm.weight),
        bias: Strided::optional(stream, norm.bias),
        rows: TeamRows::of(y.shape()),
        centred: norm.centred.into(),
        sigmoid_gate: norm.sigmoid_gate.into(),
        epsilon: norm.epsilon,
    };
    let groups = [&[args.x, args.second][..], &[args.y], &[args.weight, args.bias]];
    let forms = [adds.into(), gate.is_some().into()];
    let (kernel, blocks) = match gate {
        Some(_) => args.rows.kernel_for_heads(stream.gpu(), &NORMALIZE, &groups, &forms)?,
        None => args.rows.kernel(stream.gpu(), &NORMALIZE, &groups, &forms)?,
    };
    // SAFETY: the kernel touches the views within `rows`, which is their shape, and one row of the weight and the bias.
    Ok(unsafe { stream.launch(&kernel, blocks, &args) }?)
}
