//! Runs an op of lowbit's on candle's tensors.

use std::cell::Cell;

use candle_core::{CpuStorage, DType, Error, InplaceOp1, Layout, Result, Storage, Tensor, bail};
use lowbit::{Foreign, Stream, View, ViewMut};

use crate::streams::{unsupported, with_stream};

/// The whole of a storage, while it is locked.
pub struct Memory {
    pub address: usize,
    pub len: usize,
    pub dtype: lowbit::DType,
}

/// Evaluates the body for whichever type a storage of the CPU or of CUDA holds.
macro_rules! each_type {
    ($storage:ident, $value:expr, |$slice:ident, $dtype:ident| $body:expr) => {
        each_type!($storage, $value, $slice, $dtype, $body, U8 U8 U32 U32 F16 F16 BF16 Bf16 F32 F32 F8E4M3 Fp8)
    };
    ($storage:ident, $value:expr, $slice:ident, $dtype:ident, $body:expr, $($theirs:ident $ours:ident)*) => {
        match $value {
            $($storage::$theirs($slice) => {
                let $dtype = lowbit::DType::$ours;
                Ok($body)
            })*
            _ => Err(candle_core::Error::msg("lowbit takes tensors of f32, f16, bf16, f8e4m3, u8 and u32")),
        }
    };
}
#[cfg(feature = "cuda")]
pub(crate) use each_type;

/// A new tensor on the device of `inputs`, which `work` fills. The second list holds the inputs that may be absent.
pub fn produce<const N: usize, const M: usize>(
    name: &'static str,
    (inputs, optional): ([&Tensor; N], [Option<&Tensor>; M]),
    (dtype, shape): (DType, &[usize]),
    work: impl for<'a> FnOnce(&Stream, [View<'a>; N], [Option<View<'a>>; M], ViewMut<'a>) -> lowbit::Result<()>,
) -> Result<Tensor> {
    let all = Vec::from_iter(inputs.into_iter().chain(optional.into_iter().flatten()));
    let device = inputs[0].device();
    if let Some(other) = all.iter().find(|input| !input.device().same_device(device)) {
        return Err(Error::DeviceMismatchBinaryOp { lhs: device.location(), rhs: other.device().location(), op: name });
    }
    // An op leaves alone what a bad index names, and the queries of no sequence.
    let output = Tensor::zeros(shape, dtype, device)?;
    let work = move |stream: &Stream, views: &[View], out: ViewMut| {
        let mut rest = views[N..].iter().copied();
        let optional = optional.map(|input| input.and_then(|_| rest.next()));
        work(stream, std::array::from_fn(|at| views[at]), optional, { out }.view_mut())
    };
    output.inplace_op1(&Fill { name, inputs: &all, work: Cell::new(Some(work)) })?;
    Ok(output)
}

/// The only way to write a tensor's storage. That tensor is new, so it shares no lock with the inputs.
struct Fill<'a, F> {
    name: &'static str,
    inputs: &'a [&'a Tensor],
    work: Cell<Option<F>>,
}

impl<F: FnOnce(&Stream, &[View], ViewMut) -> lowbit::Result<()>> Fill<'_, F> {
    /// # Safety
    /// Each memory is the storage of its input or of the output, which stays locked, and ready on the device's stream.
    unsafe fn run(&self, inputs: &[Memory], output: Memory, layout: &Layout) -> Result<()> {
        let Some(work) = self.work.take() else { bail!("{} has already run", self.name) };
        with_stream(self.inputs[0].device(), |stream| {
            let wrap = |memory: &Memory, layout: &Layout| {
                let reach = layout.dims().iter().zip(layout.stride()).map(|(size, step)| size.saturating_sub(1) * step);
                let last = layout.start_offset() + reach.sum::<usize>();
                assert!(last < memory.len || layout.dims().contains(&0), "a layout of candle's leaves its storage");
                let address = memory.address + layout.start_offset() * memory.dtype.size();
                // SAFETY: the caller's promise, and the elements lie in the storage. candle frees in stream order.
                unsafe { Foreign::new(stream.device(), address, memory.dtype, layout.dims(), layout.stride()) }
            };
            let arrays = inputs.iter().zip(self.inputs).map(|(memory, input)| wrap(memory, input.layout()));
            let arrays = arrays.collect::<lowbit::Result<Vec<_>>>()?;
            work(stream, &Vec::from_iter(arrays.iter().map(Foreign::view)), wrap(&output, layout)?.view_mut()?)
        })
    }
}

impl<F: FnOnce(&Stream, &[View], ViewMut) -> lowbit::Result<()>> InplaceOp1 for Fill<'_, F> {
    fn name(&self) -> &'static str {
        self.name
    }

    fn cpu_fwd(&self, output: &mut CpuStorage, layout: &Layout) -> Result<()> {
        let locks = Vec::from_iter(self.inputs.iter().map(|input| input.storage_and_layout().0));
        let inputs = locks.iter().map(|lock| match &**lock {
            Storage::Cpu(storage) => each_type!(CpuStorage, storage, |values, dtype| {
                Memory { address: values.as_ptr().expose_provenance(), len: values.len(), dtype }
            }),
            other => Err(unsupported(&other.device())),
        });
        let output = each_type!(CpuStorage, output, |values, dtype| {
            Memory { address: values.as_mut_ptr().expose_provenance(), len: values.len(), dtype }
        });
        // SAFETY: `locks` and the borrow of the output last through the call.
        unsafe { self.run(&inputs.collect::<Result<Vec<_>>>()?, output?, layout) }
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(&self, output: &mut candle_core::CudaStorage, layout: &Layout) -> Result<()> {
        let stream = output.device.cuda_stream();
        let locks = Vec::from_iter(self.inputs.iter().map(|input| input.storage_and_layout().0));
        let inputs = locks.iter().map(|lock| match &**lock {
            Storage::Cuda(storage) => crate::cuda::read(storage, &stream),
            other => Err(unsupported(&other.device())),
        });
        let (inputs, _reads): (Vec<_>, Vec<_>) = inputs.collect::<Result<_>>()?;
        let (output, _write) = crate::cuda::write(output, &stream)?;
        // SAFETY: as on the CPU, and `read` and `write` have made the stream wait for the storages.
        unsafe { self.run(&inputs, output, layout) }
    }
}

/// The tensor itself, or a copy if its leading dimensions have no one stride.
pub fn as_rows(x: &Tensor) -> Result<Tensor> {
    let leading = x.dims().iter().zip(x.stride()).rev().skip(1).filter(|(size, _)| **size > 1);
    let folds = leading.clone().zip(leading.skip(1)).all(|((size, step), (_, outer))| size * step == *outer);
    if folds { Ok(x.clone()) } else { x.contiguous() }
}

/// The shape of `x` with its last dimension replaced.
pub fn with_columns(x: &Tensor, columns: usize) -> Vec<usize> {
    x.dims().iter().take(x.rank().saturating_sub(1)).copied().chain([columns]).collect()
}

/// Applies a builder's method if its setting was given.
pub fn with<Op, T>(op: Op, setting: Option<T>, method: impl FnOnce(Op, T) -> Op) -> Op {
    match setting {
        Some(setting) => method(op, setting),
        None => op,
    }
}
