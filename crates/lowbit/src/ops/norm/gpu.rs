use lowbit_gpu::{Stream, Template, kernel_args, source};

use super::{Norm, Operands};
use crate::Result;
use crate::ops::strided::{STRIDED, Strided};

kernel_args! {
    struct NormalizeArgs {
        x: Strided,
        residual: Strided,
        y: Strided,
        weight: Strided,
        bias: Strided,
        rows: u64,
        inner: u64,
        d: u32,
        centred: u32,
        epsilon: f32,
    }
}

static NORMALIZE: Template =
    Template { name: "Normalize", sources: &[STRIDED, source!("normalize.cu")], args: NormalizeArgs::DECL };

pub(super) fn run(stream: &Stream, norm: &Norm, Operands { x, residual, y }: Operands) -> Result<()> {
    let [outer, inner, d] = std::array::from_fn(|dim| y.shape()[dim] as u64);
    // The small team holds a head of up to 256 in its registers.
    let team: u32 = if d <= 256 { 16 } else { 256 };
    let kernel = stream.gpu().kernel(&NORMALIZE, &[team.into()])?;
    let args = NormalizeArgs {
        x: Strided::input(stream, x.unwrap_or(y.view())),
        residual: residual.map_or(Strided::ABSENT, |residual| Strided::output(stream, &residual)),
        y: Strided::output(stream, &y),
        weight: Strided::optional(stream, norm.weight),
        bias: Strided::optional(stream, norm.bias),
        rows: outer * inner,
        inner,
        d: d as u32,
        centred: norm.centred.into(),
        epsilon: norm.epsilon,
    };
    // SAFETY: the kernel touches `rows` rows of `d`, which is the views' shape, and `d` of the weight and the bias.
    Ok(unsafe { stream.launch(&kernel, args.rows.div_ceil((kernel.threads() / team).into()), &args) }?)
}
