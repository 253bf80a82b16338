//! The matrices of a mixture of experts, as one weight.

use std::fmt;

use lowbit_formats::TensorBuf;

use super::{MAX_EXTENT, Weight, cpu};
use crate::error::require;
use crate::{Device, Format, Result, Stream, TensorData};

/// Grouping keeps a count for each expert in shared memory.
pub(crate) const MAX_EXPERTS: usize = 1024;

/// A gated expert's rows alternate between gate and up in runs of this many, so that a tile holds both of each pair.
pub(crate) const GATE_RUN: usize = 8;

/// E matrices of N rows by K columns in one [`Format`], for [`ExpertLinear`](crate::ExpertLinear).
pub struct Experts {
    /// The experts one below the other, each filled up with zeros to `stride` rows.
    pub(crate) stack: Weight,
    pub(crate) stride: usize,
    pub(crate) gated: bool,
    count: usize,
    rows: usize,
}

impl Experts {
    /// Packs a tensor of shape `[E, N, K]` with at most 1,024 experts. When this returns, any stream may use it.
    pub fn load(stream: &Stream, data: TensorData) -> Result<Self> {
        Self::stack(stream, &[data.joined().as_ref().map_or(data, TensorBuf::data)])
    }

    /// Packs two tensors of one shape and format, so that one pass computes `silu(gate x) * (up x)`.
    pub fn load_gated(stream: &Stream, gate: TensorData, up: TensorData) -> Result<Self> {
        require_alike(gate, up)?;
        match joined_pair(gate, up)? {
            Some([gate, up]) => Self::stack(stream, &[gate.data(), up.data()]),
            None => Self::stack(stream, &[gate, up]),
        }
    }

    fn stack(stream: &Stream, parts: &[TensorData]) -> Result<Self> {
        let name = parts[0].name();
        let shape = parts[0].shape();
        let format = parts[0].format();
        require!(shape.len() == 3, Shape, "load", "`{name}` has the shape {shape:?}, not [E, N, K]");
        let (count, rows, columns) = (shape[0], shape[1], shape[2]);
        require!(count <= MAX_EXPERTS, Shape, "load", "`{name}` has {count} experts; the limit is {MAX_EXPERTS}");
        require!(rows <= MAX_EXTENT, Shape, "load", "`{name}` is {shape:?}; a side may be {MAX_EXTENT}");
        let stride = (parts.len() * rows.next_multiple_of(GATE_RUN)).next_multiple_of(cpu::PANEL);
        let row_bytes = format.row_bytes(columns)?;
        let stack = Weight::pack(stream, name, format, [count * stride, columns], &|index| {
            let expert = index / stride;
            let run = index % stride / GATE_RUN;
            let part = &parts[run % parts.len()];
            let row = run / parts.len() * GATE_RUN + index % GATE_RUN;
            if row < rows { &part.bytes()[(expert * rows + row) * row_bytes..][..row_bytes] } else { &[] }
        })?;
        Ok(Self { stack, stride, gated: parts.len() == 2, count, rows })
    }

    /// The bytes that they were loaded from: if they are gated, the gates' and then the up projections'. The stream is
    /// of their device.
    pub fn to_blocks(&self, stream: &Stream) -> Result<Vec<u8>> {
        self.stack.unstacked(stream, [1 + usize::from(self.gated), self.count, self.rows], self.stride)
    }

    /// Where an expert's rows are in the stack: if it is gated, the gate's and then the up projection's.
    pub(crate) fn rows_in_stack(&self, expert: usize) -> Vec<u32> {
        let parts = 1 + usize::from(self.gated);
        let place = |part, row| expert * self.stride + (row / GATE_RUN * parts + part) * GATE_RUN + row % GATE_RUN;
        (0..parts).flat_map(|part| (0..self.rows).map(move |row| place(part, row) as u32)).collect()
    }

    /// Whether they are from [`load_gated`](Self::load_gated).
    pub fn is_gated(&self) -> bool {
        self.gated
    }

    /// The format that they were loaded in.
    pub fn format(&self) -> Format {
        self.stack.format()
    }

    /// E, the number of experts.
    pub fn count(&self) -> usize {
        self.count
    }

    /// N, the number of an expert's outputs.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// K, the number of inputs.
    pub fn columns(&self) -> usize {
        self.stack.columns()
    }

    /// The memory that they take on their device.
    pub fn packed_bytes(&self) -> usize {
        self.stack.packed_bytes()
    }

    /// The device that they are packed for.
    pub fn device(&self) -> Device {
        self.stack.device()
    }
}

impl Weight {
    /// Packs two tensors of one format and shape `[N, K]`, where 8 divides N, so that a [`Linear`](crate::Linear) of
    /// the weight computes `silu(gate x) * (up x)` in one pass.
    ///
    /// That matmul takes no bias and is not merged with others, and no other op takes the weight.
    pub fn load_gated(stream: &Stream, gate: TensorData, up: TensorData) -> Result<Self> {
        require_alike(gate, up)?;
        if let Some([gate, up]) = joined_pair(gate, up)? {
            return Self::load_gated(stream, gate.data(), up.data());
        }
        let name = gate.name();
        let shape = gate.shape();
        let format = gate.format();
        let fits = shape.len() == 2 && shape[0].is_multiple_of(GATE_RUN);
        require!(fits, Shape, "load", "`{name}` has the shape {shape:?}, not [N, K] with N a multiple of {GATE_RUN}");
        let row_bytes = format.row_bytes(shape[1])?;
        let weight = Self::pack(stream, name, format, [shape[0].saturating_mul(2), shape[1]], &|index| {
            let part = [gate, up][index / GATE_RUN % 2];
            let row = index / (2 * GATE_RUN) * GATE_RUN + index % GATE_RUN;
            &part.bytes()[row * row_bytes..][..row_bytes]
        })?;
        Ok(Self { gated: true, ..weight })
    }
}

fn require_alike(gate: TensorData, up: TensorData) -> Result<()> {
    let describe = |data: TensorData| format!("`{}` is {} {:?}", data.name(), data.format(), data.shape());
    require!(gate.format() == up.format(), DType, "load", "{}, but {}", describe(gate), describe(up));
    require!(gate.shape() == up.shape(), Shape, "load", "{}, but {}", describe(gate), describe(up));
    Ok(())
}

/// Both with their scales in their blocks, if either has scales.
fn joined_pair(gate: TensorData, up: TensorData) -> Result<Option<[TensorBuf; 2]>> {
    let names = [gate.name(), up.name()];
    require!(gate.has_scales() == up.has_scales(), DType, "load", "only one of {names:?} has scales beside it");
    Ok(gate.joined().zip(up.joined()).map(<[_; 2]>::from))
}

impl fmt::Debug for Experts {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let shape = [self.count, self.rows, self.columns()];
        let gated = if self.gated { "gated " } else { "" };
        write!(f, "{gated}{} {shape:?} on {}", self.format(), self.device())
    }
}
