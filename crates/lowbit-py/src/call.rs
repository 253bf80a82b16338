//! One call of an op: where it runs, and how arrays become its operands.
//!
//! An array on the op's device is used in place. One on the host is copied to any other device, and back if it is
//! written. Results and temporaries come from the first argument's library, whose allocator knows its streams and graphs.

use std::ops::Range;

use lowbit::{DType, Device, Foreign, Stream, Tensor, View, ViewMut};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::array::{Array, Order};
use crate::error::{Result, require};
use crate::library::{self, Kind};
use crate::streams::Lease;

pub struct Call<'a, 'py> {
    op: &'static str,
    first: &'a Array<'py>,
    stream: Lease<'py>,
    /// Whether the work must end before the call returns.
    waits: bool,
    /// The name and the addresses of each argument, and whether it is written.
    claims: Vec<(&'static str, Range<usize>, bool)>,
    /// What the call itself has allocated.
    made: Vec<Array<'py>>,
    /// The caller's array for the result.
    out: Option<&'a Array<'py>>,
}

/// It must not outlive its call.
pub struct Operand {
    array: Foreign,
    staged: Option<Box<Tensor>>,
    /// Its place among the arrays that the call has made.
    made: Option<usize>,
}

impl Operand {
    pub fn view(&self) -> View<'_> {
        self.staged.as_deref().map_or_else(|| self.array.view(), Tensor::view)
    }

    pub fn view_mut(&mut self) -> lowbit::Result<ViewMut<'_>> {
        self.staged.as_mut().map_or_else(|| self.array.view_mut(), |staged| Ok(staged.view_mut()))
    }
}

impl<'a, 'py> Call<'a, 'py> {
    /// A call on `device`, or else where its first array is.
    pub fn new(op: &'static str, first: &'a Array<'py>, device: Option<Device>) -> Result<Self> {
        let (py, device) = (first.object.py(), device.unwrap_or_else(|| first.device.clone()));
        let is_near = first.order == Order::Host || first.device == device;
        require!(is_near, PyValueError, "{op}: the input is on {}, but the op runs on {device}", first.device);
        let stream = match handle(first) {
            None => Lease::new(py, &device)?,
            // SAFETY: it is the default stream, or the array's library has just named it as this device's current one.
            Some(handle) => unsafe { Lease::borrowed(py, &device, handle) }?,
        };
        stream.poll()?;
        Ok(Self { op, first, stream, waits: false, claims: Vec::new(), made: Vec::new(), out: None })
    }

    /// Has [`result`](Self::result) use the caller's array, if there is one.
    pub fn with_out(self, out: &'a Option<Array<'py>>) -> Self {
        Self { out: out.as_ref(), ..self }
    }

    pub fn input(&mut self, name: &'static str, array: &'a Array) -> Result<Operand> {
        self.claim(name, array, false)?;
        self.wrap(array, array.dtype, true)
    }

    pub fn optional(&mut self, name: &'static str, array: &'a Option<Array>) -> Result<Option<Operand>> {
        array.as_ref().map(|array| self.input(name, array)).transpose()
    }

    /// An input that is seen as a matrix. It is copied if its strides make none.
    pub fn rows(&mut self, name: &'static str, array: &'a Array) -> Result<Operand> {
        let (input, (&columns, leading)) = (self.input(name, array)?, array.shape.split_last().unwrap_or((&1, &[])));
        let is_matrix = leading.len() <= 1 || input.view().reshape([leading.iter().product(), columns]).is_ok();
        if is_matrix { Ok(input) } else { self.converted(&input, array.dtype) }
    }

    /// Integers of any type, as u32. A negative one becomes 2³¹ or more.
    pub fn indices(&mut self, name: &'static str, array: &'a Array<'py>) -> Result<Operand> {
        self.indices_up_to(name, array, u32::MAX)
    }

    /// Like [`indices`](Self::indices), where an int64 above `largest` becomes that.
    pub fn indices_up_to(&mut self, name: &'static str, array: &'a Array<'py>, largest: u32) -> Result<Operand> {
        let (op, dtype) = (self.op, array.dtype);
        require!(dtype.is_integer(), PyTypeError, "{op}: {name} must be integers, not {dtype}");
        require!(!array.is_boolean, PyTypeError, "{op}: {name} must be integers, not booleans");
        self.claim(name, array, false)?;
        if dtype.size() == size_of::<u32>() {
            let input = self.wrap(array, DType::U32, true)?;
            let is_flat = input.view().reshape([array.shape.iter().product()]).is_ok();
            return if is_flat { Ok(input) } else { self.converted(&input, DType::U32) };
        }
        // A cast keeps the low bits, which could bring an index that is far out of range into it.
        // Indexing keeps NumPy from making a scalar of an array with no dimensions.
        let clip =
            || Array::new(array.object.call_method1("clip", (-1, largest))?.get_item(array.object.py().Ellipsis())?);
        let clipped = (dtype == DType::I64).then(clip).transpose()?;
        let input = self.wrap(clipped.as_ref().unwrap_or(array), dtype, true)?;
        self.made.extend(clipped);
        self.converted(&input, DType::U32)
    }

    pub fn optional_indices(&mut self, name: &'static str, array: &'a Option<Array<'py>>) -> Result<Option<Operand>> {
        array.as_ref().map(|array| self.indices(name, array)).transpose()
    }

    /// An argument that the op changes. Pass it to [`write_back`](Self::write_back) afterwards.
    pub fn in_place(&mut self, name: &'static str, array: &'a Array) -> Result<Operand> {
        self.claim_to_write(name, array)?;
        self.wrap(array, array.dtype, true)
    }

    /// The keys or values of a KV cache, for heads of `head_size`. Bytes are blocks of `q8_0` or `q4_0`, whichever
    /// gives a head of their length.
    pub fn cache(
        &mut self,
        name: &'static str,
        array: &'a Array,
        head_size: usize,
        is_written: bool,
    ) -> Result<Operand> {
        if array.dtype != DType::U8 || array.is_boolean {
            return if is_written { self.in_place(name, array) } else { self.input(name, array) };
        }
        let blocks = array
            .as_cache_blocks(head_size)
            .map_err(|why| PyValueError::new_err(format!("{}: {name} {why}", self.op)))?;
        if is_written {
            self.claim_to_write(name, array)?;
        } else {
            self.claim(name, array, false)?;
        }
        self.wrap(&blocks, blocks.dtype, true)
    }

    /// The op's one result: the caller's `out`, or else a new array.
    pub fn result(&mut self, kind: Kind<'_, 'py>, shape: &[usize]) -> Result<Operand> {
        let Some(out) = self.out else { return self.output(kind, shape) };
        let op = self.op;
        require!(!matches!(kind, Kind::Given(_)), PyValueError, "{op}: out has a type, so give no dtype with it");
        require!(out.shape == shape, PyValueError, "{op}: out is {:?}, but the result is {shape:?}", out.shape);
        self.in_place("out", out)
    }

    /// A new array, for [`finish`](Self::finish) or as a temporary.
    pub fn output(&mut self, kind: Kind<'_, 'py>, shape: &[usize]) -> Result<Operand> {
        // The op checks the shapes, but only after this has allocated.
        require!(shape.len() <= lowbit_formats::MAX_RANK, PyValueError, "{}: the rank is over the limit of 8", self.op);
        let is_indices = matches!(kind, Kind::Fixed(DType::U32));
        let array = library::empty(self.first, if is_indices { Kind::Fixed(DType::I32) } else { kind }, shape)?;
        let mut operand = self.wrap(&array, if is_indices { DType::U32 } else { array.dtype }, false)?;
        operand.made = Some(self.made.len());
        self.made.push(array);
        Ok(operand)
    }

    /// Runs the op while other Python threads run.
    pub fn run(&mut self, work: impl FnOnce(&Stream) -> lowbit::Result<()> + Send) -> Result<()> {
        let waits = self.waits;
        self.stream.detach(|stream| {
            let result = work(stream);
            if waits { result.and(stream.synchronize()) } else { result }
        })
    }

    /// The elements of a view of an operand, in row-major order.
    pub fn download(&mut self, view: View) -> Result<Vec<u8>> {
        self.stream.detach(|stream| view.to_bytes(stream))
    }

    pub fn write_back(&mut self, mut operand: Operand) -> Result<()> {
        let Some(staged) = &operand.staged else { return Ok(()) };
        let bytes = self.stream.detach(|stream| staged.view().to_bytes(stream))?;
        let mut host = Lease::new(self.first.object.py(), &Device::cpu())?;
        host.detach(|stream| operand.array.view_mut()?.copy_from_bytes(stream, &bytes))
    }

    pub fn finish(&mut self, output: Operand) -> Result<Bound<'py, PyAny>> {
        let made = output.made;
        self.write_back(output)?;
        match made {
            Some(at) => library::deliver(self.first, self.made[at].object.clone()),
            None => Ok(self.out.expect("it came from `result`").object.clone()),
        }
    }

    /// The usual end of a call: `work` writes its one result.
    pub fn produce(
        mut self,
        kind: Kind<'_, 'py>,
        shape: &[usize],
        work: impl FnOnce(&Stream, ViewMut) -> lowbit::Result<()> + Send,
    ) -> Result<Bound<'py, PyAny>> {
        let mut output = self.result(kind, shape)?;
        self.run(|stream| work(stream, output.view_mut()?))?;
        self.finish(output)
    }

    fn converted(&mut self, input: &Operand, dtype: DType) -> Result<Operand> {
        let mut copy = self.output(Kind::Fixed(dtype), input.view().shape())?;
        self.stream.detach(|stream| lowbit::copy(stream, input.view(), copy.view_mut()?))?;
        Ok(copy)
    }

    fn claim_to_write(&mut self, name: &'static str, array: &Array) -> Result<()> {
        require!(array.is_writable, PyValueError, "{}: {name} is read-only, reversed or not aligned", self.op);
        self.claim(name, array, true)?;
        Ok(library::note_write(array)?)
    }

    /// Refuses an argument that is out of the stream's reach, or that shares memory with another while one is written.
    fn claim(&mut self, name: &'static str, array: &Array, is_written: bool) -> Result<()> {
        let (op, first, span) = (self.op, self.first, array.span());
        if array.order != Order::Host {
            let (here, there) = (&array.device, &first.device);
            require!(here == there, PyValueError, "{op}: {name} is on {here}, but the first array is on {there}");
            require!(handle(array) == handle(first), PyValueError, "{op}: {name} is on another library's stream");
        }
        for (other, theirs, is_theirs_written) in &self.claims {
            let overlaps = span.start.max(theirs.start) < span.end.min(theirs.end);
            let is_safe = !(overlaps && (is_written || *is_theirs_written));
            require!(is_safe, PyValueError, "{op}: {name} and {other} overlap in memory, and one is written");
        }
        self.claims.push((name, span, is_written));
        Ok(())
    }

    fn wrap(&mut self, array: &Array, dtype: DType, is_read: bool) -> Result<Operand> {
        self.waits |= !matches!(array.order, Order::Current(_));
        // SAFETY: DLPack vouches for the memory while `array` lives, which is for the whole call. Work that goes on
        // after it is on the library's own stream, by which its allocator orders reuse. `claim` keeps what is written
        // apart from the rest. As with NumPy, other threads must leave an array alone during a call.
        let foreign = unsafe { Foreign::new(&array.device, array.address, dtype, &array.shape, &array.strides) }?;
        let mut operand = Operand { array: foreign, staged: None, made: None };
        if array.device != *self.stream.device() {
            let (view, mut host) = (operand.array.view(), Lease::new(array.object.py(), &array.device)?);
            let bytes = is_read.then(|| host.detach(|stream| view.to_bytes(stream))).transpose()?;
            operand.staged = Some(self.stream.detach(|stream| {
                let mut staged = Tensor::zeros(stream, dtype, view.shape())?;
                bytes.map(|bytes| staged.view_mut().copy_from_bytes(stream, &bytes)).transpose()?;
                Ok(staged.into())
            })?);
        }
        Ok(operand)
    }
}

/// The stream on which an array is ready, unless it is on the host.
fn handle(array: &Array) -> Option<usize> {
    match array.order {
        Order::Host => None,
        Order::Current(handle) => Some(handle),
        Order::Default => Some(0),
    }
}

/// An array's elements in row-major order, wherever it is.
pub fn download(op: &'static str, array: &Array) -> Result<Vec<u8>> {
    let mut call = Call::new(op, array, None)?;
    let input = call.input("the array", array)?;
    call.download(input.view())
}
