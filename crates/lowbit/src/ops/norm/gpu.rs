use lowbit_gpu::{Stream, Template, kernel_args};

use super::{Norm, Operands};
use crate::Result;
use crate::kernel::strided::Strided;
use crate::kernel::team::TeamRows;
use crate::kernel::template;

kernel_args! {
    struct NormalizeArgs {
        x: Strided,
        residual: Strided,
        y: Strided,
        weight: Strided,
        bias: Strided,
        rows: TeamRows,
        centred: u32,
        epsilon: f32,
    }
}

static NORMALIZE: Template = template("Normalize", "ops/norm/normalize.cu", NormalizeArgs::DECL);

pub(super) fn run(stream: &Stream, norm: &Norm, Operands { x, residual, y }: Operands) -> Result<()> {
    let adds = residual.is_some();
    let args = NormalizeArgs {
        x: Strided::input(stream, x.unwrap_or(y.view())),
        residual: residual.map_or(Strided::ABSENT, |residual| Strided::output(stream, &residual)),
        y: Strided::output(stream, &y),
        weight: Strided::optional(stream, norm.weight),
        bias: Strided::optional(stream, norm.bias),
        rows: TeamRows::of(y.shape()),
        centred: norm.centred.into(),
        epsilon: norm.epsilon,
    };
    let groups = [&[args.x, args.residual][..], &[args.y], &[args.weight, args.bias]];
    let (kernel, blocks) = args.rows.kernel(stream.gpu(), &NORMALIZE, &groups, &[adds.into()])?;
    // SAFETY: the kernel touches the views within `rows`, which is their shape, and one row of the weight and the bias.
    Ok(unsafe { stream.launch(&kernel, blocks, &args) }?)
}
