//! The matmuls of tokens with the experts that they are routed to.
//!
//! A *route* is a token with one of its experts. Routes are numbered as the elements of `ids` are, and each has a row of
//! the output.

#[cfg(feature = "diagnostics")]
pub(crate) mod bench;
#[cfg(feature = "diagnostics")]
pub(crate) mod cases;
mod cpu;
mod gpu;
mod plan;

use crate::error::require;
use crate::ops::linear::gpu::Tiling;
use crate::ops::linear::prologue::Prologue;
use crate::weight::{MAX_EXTENT, Placed};
use crate::{Activations, DType, Experts, Gate, Input, Result, Rotation, Stream, View, ViewMut};

/// `y[t, j] = x[t] Wᵀ`, where W is expert `ids[t, j]`. With [gated](Experts::load_gated) experts it is
/// `silu(x[t] Gᵀ) * (x[t] Uᵀ)`, or another [`gate`](Self::gate), in one pass.
///
/// ```
/// # use lowbit::{DType, Device, ExpertLinear, Experts, Format, Tensor, TensorData};
/// # let stream = Device::cpu().stream()?;
/// # let bytes = Vec::from_iter([1f32, 2.0, 3.0].into_iter().flat_map(|value| value.to_le_bytes().repeat(32)));
/// let experts = Experts::load(&stream, TensorData::new("experts", Format::F32, &[3, 1, 32], &bytes)?)?;
/// let (x, ids) = (Tensor::from_slice(&stream, &[1f32; 32], [1, 32])?, Tensor::from_slice(&stream, &[2u32, 0], [1, 2])?);
/// let mut y = Tensor::zeros(&stream, DType::F32, [1, 2, 1])?;
/// ExpertLinear::new(&experts).run(&stream, &x, &ids, &mut y)?;
/// assert_eq!(y.view().to_vec::<f32>(&stream)?, [96.0, 32.0]);
/// # Ok::<(), lowbit::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct ExpertLinear<'a> {
    experts: &'a Experts,
    bias: Option<View<'a>>,
    gate: Gate,
    rotation: Option<&'a Rotation>,
    activations: Activations,
    skips_absent: bool,
    /// Tests and benchmarks set this to reach a kernel that would not be chosen.
    tiling: Option<Tiling>,
}

/// The checked operands: `x` and `y` are matrices, `y` is not empty, and `ids` is `[T, top]`.
struct Operands<'a> {
    experts: &'a Experts,
    bias: Option<View<'a>>,
    gate: Gate,
    x: Input<'a>,
    ids: View<'a>,
    y: ViewMut<'a>,
    /// The routes that share each row of `x`.
    fan_out: usize,
    skips_absent: bool,
}

impl<'a> ExpertLinear<'a> {
    /// A matmul with [`Activations::Auto`].
    pub fn new(experts: &'a Experts) -> Self {
        Self {
            experts,
            bias: None,
            gate: Gate::SwiGlu,
            rotation: None,
            activations: Activations::Auto,
            skips_absent: false,
            tiling: None,
        }
    }

    /// Adds each expert's bias, `[E, N]` in any float type and with any strides.
    ///
    /// For gated experts it is `[E, 2, N]`: the gate's and then the up projection's, both added before the gate function.
    pub fn bias(self, bias: impl Into<View<'a>>) -> Self {
        Self { bias: Some(bias.into()), ..self }
    }

    /// Replaces SwiGLU as the function of [gated](Experts::load_gated) experts.
    pub fn gate(self, gate: Gate) -> Self {
        Self { gate, ..self }
    }

    /// Scales and rotates `x` first, as ParoQuant experts expect. They all share it.
    pub fn rotation(self, rotation: &'a Rotation) -> Self {
        Self { rotation: Some(rotation), ..self }
    }

    /// Chooses the precision of the activations.
    pub fn activations(self, activations: Activations) -> Self {
        Self { activations, ..self }
    }

    /// Passes over an id of E or more without reporting it, as for an expert that another device holds.
    pub fn skip_absent(self) -> Self {
        Self { skips_absent: true, ..self }
    }

    /// `ids` is u32 `[T, top]` and `y` is `[T, top, N]`. `x` is `[T, K]`, or `[T, top, K]` to give each of a token's
    /// experts a row of its own.
    ///
    /// An id of E or more leaves its row of `y` as it was, and the stream's next synchronization reports it.
    pub fn run<'b>(
        &self,
        stream: &Stream,
        x: impl Into<Input<'b>>,
        ids: impl Into<View<'b>>,
        y: impl Into<ViewMut<'b>>,
    ) -> Result<()> {
        const OP: &str = "experts";
        let x = x.into();
        let ids = ids.into();
        let y = y.into();
        let Self { experts, bias, gate, skips_absent, .. } = *self;
        let placed = experts.stack.on(stream, OP)?;
        x.require_columns(stream, OP, experts.columns())?;
        y.require_floats(stream, OP, "y")?;
        ids.require_on(stream, OP, "ids")?;
        require!(ids.dtype() == DType::U32, DType, OP, "ids is {}, not u32", ids.dtype());
        require!(ids.shape().len() == 2, Shape, OP, "ids is {:?}, not [T, top]", ids.shape());
        let shape @ [tokens, top, n] = [ids.shape()[0], ids.shape()[1], experts.rows()];
        let is_shared = x.leading() == [tokens];
        require!(is_shared || x.leading() == [tokens, top], Shape, OP, "x is {x}, but ids is {:?}", ids.shape());
        require!(y.shape() == shape, Shape, OP, "y is {:?}, but ids and the experts make {shape:?}", y.shape());
        require!(tokens * top <= MAX_EXTENT, Shape, OP, "ids is {:?}; it may hold {MAX_EXTENT}", ids.shape());
        gate.check_setting(OP, experts.gated)?;
        if let Some(bias) = bias {
            bias.require_floats(stream, OP, "bias")?;
            let wanted: &[_] = if experts.gated { &[experts.count(), 2, n] } else { &[experts.count(), n] };
            require!(bias.shape() == wanted, Shape, OP, "bias is {:?}, but the experts need {wanted:?}", bias.shape());
        }
        let prologue = Prologue::new(stream, OP, &x, experts.format(), self.activations, self.rotation)?;

        let fan_out = if is_shared { top } else { 1 };
        let operands = Operands { experts, bias, gate, x: x.rows(OP)?, ids, y: y.rows(OP)?, fan_out, skips_absent };
        match placed {
            _ if tokens * top == 0 || n == 0 => Ok(()),
            Placed::Cpu(cpu, packed) => {
                prologue.on_cpu(cpu, operands.x, |x, int8| cpu::run(cpu, packed, Operands { x, ..operands }, int8))
            }
            Placed::Gpu(queue, packed) => gpu::run(queue, packed, operands, prologue, self.tiling),
        }
    }
}
