//! What the tests share.

use bytemuck::Pod;
use lowbit_gpu::{Buffer, Gpu, In, Out, Param, Result, Stream, Template, kernel_args};

pub type Tests<T> = &'static [(&'static str, fn(&T))];

/// Lists functions under their own names.
macro_rules! tests {
    ($($test:ident),+ $(,)?) => { &[$((stringify!($test), $test)),+] };
}

/// Declares kernels that take [`Words`].
macro_rules! templates {
    ($file:literal: $($constant:ident = $name:literal),+ $(,)?) => {$(
        pub static $constant: lowbit_gpu::Template = lowbit_gpu::Template {
            name: $name,
            source: lowbit_gpu::source!($file), headers: &[],
            args: $crate::support::Words::DECL,
        };
    )+};
}

pub(crate) use {templates, tests};

kernel_args! {
    pub struct Words { x: In, y: Out, len: u32 }
}

templates!("runtime.cu": ADD = "AddConstant", REPORT = "Report", REVERSE = "Reverse", SPILL = "Spill");

/// Opens a device by the name that it displays.
pub fn open(name: &str) -> Result<Gpu> {
    match name.split_once(':').expect("a device is spelled DRIVER:WHICH") {
        ("cuda", ordinal) => Gpu::cuda(ordinal.parse().unwrap()),
        ("hip", ordinal) => Gpu::hip(ordinal.parse().unwrap()),
        (_, arch) => Gpu::sim(arch),
    }
}

pub fn upload<T: Pod>(stream: &Stream, values: &[T]) -> Buffer {
    let buffer = stream.alloc(size_of_val(values)).unwrap();
    stream.upload(&buffer, 0, bytemuck::cast_slice(values)).unwrap();
    buffer
}

pub fn download(stream: &Stream, buffer: &Buffer) -> Vec<u32> {
    let mut words = vec![0; buffer.len() / 4];
    stream.download(buffer, 0, bytemuck::cast_slice_mut(&mut words)).unwrap();
    words
}

/// y = x + amount, for as many words as both hold.
pub fn add(stream: &Stream, amount: u32, x: &Buffer, y: &Buffer) -> Result<()> {
    let kernel = stream.gpu().kernel(&ADD, &[amount.into()])?;
    let len = x.len().min(y.len()) as u32 / 4;
    let args = Words { x: stream.input(x, 0), y: stream.output(y, 0), len };
    // SAFETY: the kernel stops at `len`.
    unsafe { stream.launch(&kernel, len.div_ceil(kernel.threads()).into(), &args) }
}

pub fn report(stream: &Stream, code: u32) -> Result<()> {
    let args = Words { x: In::NULL, y: stream.fault_word(), len: code };
    // SAFETY: the kernel writes one word.
    unsafe { stream.launch(&stream.gpu().kernel(&REPORT, &[])?, 1, &args) }
}

/// One launch of a kernel that takes [`Words`].
pub struct Run<'a> {
    pub template: &'static Template,
    pub params: &'a [Param],
    pub blocks: u64,
    pub outputs: usize,
}

impl Run<'_> {
    /// # Safety
    /// The kernel stays within its buffers, or the device is simulated and stops it.
    pub unsafe fn on(&self, gpu: &Gpu, inputs: &[u32]) -> Result<Vec<u32>> {
        let stream = gpu.stream()?;
        let x = upload(&stream, inputs);
        let y = stream.alloc(4 * self.outputs)?;
        let args = Words { x: stream.input(&x, 0), y: stream.output(&y, 0), len: self.outputs as u32 };
        // SAFETY: the caller's promise.
        unsafe { stream.launch(&gpu.kernel(self.template, self.params)?, self.blocks, &args) }?;
        Ok(download(&stream, &y))
    }
}
