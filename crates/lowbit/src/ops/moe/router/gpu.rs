use lowbit_gpu::{Out, Stream, Template, kernel_args};

use super::{MAX_EXPERTS, Router};
use crate::kernel::strided::{CHUNK, Strided};
use crate::kernel::template;
use crate::{DType, Result, View, ViewMut};

kernel_args! {
    struct RouteArgs {
        logits: Strided,
        weights: Strided,
        selection_bias: Strided,
        expert_scales: Strided,
        ids: Out,
        id_strides: [u64; 2],
        experts: u32,
        k: u32,
        sigmoid: u32,
        renormalize: u32,
        epsilon: f32,
        scale: f32,
    }

    struct CombineArgs { outputs: Strided, weights: Strided, y: Strided, tokens: u64, k: u64, n: u64 }
}

static ROUTE: Template = template("Route", "ops/moe/router/route.cu", RouteArgs::DECL);
static COMBINE: Template = template("Combine", "ops/moe/router/combine.cu", CombineArgs::DECL);

pub(super) fn route(stream: &Stream, router: &Router, logits: View, ids: ViewMut, weights: ViewMut) -> Result<()> {
    let kernel = stream.gpu().kernel(&ROUTE, &[MAX_EXPERTS.into()])?;
    let args = RouteArgs {
        logits: Strided::input(stream, logits),
        weights: Strided::output(stream, &weights),
        selection_bias: Strided::optional(stream, router.selection_bias),
        expert_scales: Strided::optional(stream, router.expert_scales),
        ids: ids.output(stream),
        id_strides: [0, 1].map(|dim| ids.strides()[dim] as u64),
        experts: logits.shape()[1] as u32,
        k: ids.shape()[1] as u32,
        sigmoid: router.sigmoid.into(),
        renormalize: router.renormalize.into(),
        epsilon: router.epsilon,
        scale: router.scale,
    };
    // SAFETY: a block reads one token's `experts` logits, at most `MAX_EXPERTS`, and as many of the bias and the
    // scales. It writes its `k` ids and weights.
    Ok(unsafe { stream.launch(&kernel, logits.shape()[0] as u64, &args) }?)
}

pub(super) fn combine(stream: &Stream, outputs: View, weights: View, y: ViewMut) -> Result<()> {
    let [tokens, k, n] = std::array::from_fn(|dim| outputs.shape()[dim] as u64);
    let is_regular = weights.dtype() == DType::F32 && n.is_multiple_of(CHUNK as u64);
    let outputs = Strided::input(stream, outputs);
    let weights = Strided::input(stream, weights);
    let args = CombineArgs { outputs, weights, y: Strided::output(stream, &y), tokens, k, n };
    let types = match (Strided::common_type(&[args.outputs]), Strided::common_type(&[args.y])) {
        (Some(x), Some(y)) if is_regular => [x, y],
        _ => ["Any".into(); 2],
    };
    let kernel = stream.gpu().kernel(&COMBINE, &types)?;
    let threads = tokens * n.div_ceil(CHUNK as u64);
    // SAFETY: the kernel touches the three views within `tokens`, `k` and `n`, which are their shapes.
    Ok(unsafe { stream.launch(&kernel, threads.div_ceil(kernel.threads().into()), &args) }?)
}
