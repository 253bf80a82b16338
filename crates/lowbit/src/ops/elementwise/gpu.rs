use lowbit_gpu::{Stream, Template, kernel_args, source};

use super::{Function, Gelu, Operands};
use crate::Result;
use crate::ops::strided::{CHUNK, STRIDED, Strided};

kernel_args! {
    struct MapArgs { a: Strided, b: Strided, out: Strided, shape: [u64; 4], threshold: f32, element_bytes: u32 }
}

static MAP: Template = Template { name: "Map", sources: &[STRIDED, source!("map.cu")], args: MapArgs::DECL };

pub(super) fn run(stream: &Stream, function: Function, Operands { a, b, out }: Operands) -> Result<()> {
    let name = match function {
        Function::Copy => "Copy",
        Function::CopyBits => "CopyBits",
        Function::Add => "Add",
        Function::SwiGlu => "SwiGlu",
        Function::Gelu(Gelu::Tanh) => "GeluTanh",
        Function::Gelu(Gelu::Erf) => "GeluErf",
        Function::FatRelu(_) => "FatRelu",
    };
    let kernel = stream.gpu().kernel(&MAP, &[name.into()])?;
    let shape = std::array::from_fn(|dim| out.shape()[dim] as u64);
    let args = MapArgs {
        a: Strided::input(stream, a.unwrap_or(out.view())),
        b: Strided::optional(stream, b),
        out: Strided::output(stream, &out),
        shape,
        threshold: function.threshold(),
        element_bytes: out.dtype().size() as u32,
    };
    let chunks = shape[0] * shape[1] * shape[2] * shape[3].div_ceil(CHUNK as u64);
    // SAFETY: the kernel touches the elements of `shape`, which is that of all three views.
    Ok(unsafe { stream.launch(&kernel, chunks.div_ceil(kernel.threads().into()), &args) }?)
}
