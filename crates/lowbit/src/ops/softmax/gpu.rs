use lowbit_gpu::{Stream, Template, kernel_args};

use super::Scores;
use crate::Result;
use crate::kernel::strided::Strided;
use crate::kernel::team::TeamRows;
use crate::kernel::template;

kernel_args! {
    struct SoftmaxArgs { x: Strided, y: Strided, rows: TeamRows, queries: u64, scale: f32 }
}

static SOFTMAX: Template = template("Softmax", "ops/softmax/softmax.cu", SoftmaxArgs::DECL);
static CAUSAL_MASK: Template = template("CausalMask", "ops/softmax/softmax.cu", SoftmaxArgs::DECL);

/// The softmax, whose `scale` makes scores in base 2, or without one only the mask.
pub(super) fn run(stream: &Stream, Scores { x, y, queries }: Scores, scale: Option<f32>) -> Result<()> {
    let rows = TeamRows::of(y.shape());
    let x = Strided::input(stream, x.unwrap_or(y.view()));
    let y = Strided::output(stream, &y);
    let (kernel, blocks) = match scale {
        Some(_) => rows.kernel(stream.gpu(), &SOFTMAX, &[&[x], &[y]], &[])?,
        None => rows.kernel(stream.gpu(), &CAUSAL_MASK, &[], &[])?,
    };
    let args = SoftmaxArgs { x, y, rows, queries: queries as u64, scale: scale.unwrap_or_default() };
    // SAFETY: the kernels touch the views within `rows`, which is their shape.
    Ok(unsafe { stream.launch(&kernel, blocks, &args) }?)
}
