//! The steps that make a matmul's input, which can share a launch with its rotation and rounding.

mod cpu;
pub(in crate::ops::linear) mod gpu;

use lowbit_formats::paro::GROUP;

use crate::error::require;
use crate::ops::linear::prologue;
use crate::stream::Queue;
use crate::weight::MAX_EXTENT;
use crate::{Link, Result, RmsNorm, Stream, View, ViewMut};

const OP: &str = "producer";

/// A norm or a gate whose result is the input of a matmul.
///
/// [`run`](Self::run) computes it alone. [`Linear::run_after`](crate::Linear::run_after) also multiplies the result,
/// and on a GPU computes it in the launch that rotates or rounds it, or in the matmul's own. Both give the same bits.
///
/// The operands are `[…, K]` of one shape, and each is f32, f16 or bf16. Arithmetic is f32, and `round` below is to
/// the type of the result.
///
/// ```
/// # use lowbit::{Activations, DType, Device, Format, Linear, Producer, Tensor, Weight};
/// # let stream = Device::cpu().stream()?;
/// # let down = Weight::quantize(&stream, &[0.5; 3 * 128], [3, 128], Format::Int4)?;
/// # let [gate, up, mut hidden, mut y] = [128, 128, 128, 3].map(|n| Tensor::zeros(&stream, DType::Bf16, [2, n]).unwrap());
/// let matmul = Linear::new(&down).activations(Activations::Fp8);
/// matmul.run_after(&stream, Producer::silu_mul(&gate, &up), &mut hidden, &mut y)?;
/// # Ok::<(), lowbit::Error>(())
/// ```
#[derive(Debug)]
pub struct Producer<'a> {
    kind: Kind,
    x: View<'a>,
    /// The residual, or the gate.
    z: Option<View<'a>>,
    sum: Option<ViewMut<'a>>,
    norm: RmsNorm<'a>,
    plus_one: bool,
    link: Option<&'a Link>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    RowNorm,
    SiluMul,
    SigmoidGate,
    GatedHeadNorm,
}

/// A checked producer with its output. The operands are matrices.
pub(crate) struct Production<'a> {
    producer: Producer<'a>,
    pub out: ViewMut<'a>,
}

impl<'a> Producer<'a> {
    /// The norm of `x`.
    pub fn rms_norm(norm: RmsNorm<'a>, x: impl Into<View<'a>>) -> Self {
        Self { norm, ..Self::new(Kind::RowNorm, x.into(), None) }
    }

    /// The norm of `x + residual`, before that is rounded. The new residual goes to `sum`: the blocks that share a row
    /// all read the old one, so it cannot be replaced in place.
    pub fn add_rms_norm(
        norm: RmsNorm<'a>,
        x: impl Into<View<'a>>,
        residual: impl Into<View<'a>>,
        sum: impl Into<ViewMut<'a>>,
    ) -> Self {
        Self { z: Some(residual.into()), sum: Some(sum.into()), ..Self::rms_norm(norm, x) }
    }

    /// `round(silu(gate)) · up`. The two may be parts of one tensor.
    pub fn silu_mul(gate: impl Into<View<'a>>, up: impl Into<View<'a>>) -> Self {
        Self::new(Kind::SiluMul, up.into(), Some(gate.into()))
    }

    /// `x · round(sigmoid(gate))`, as on the output of gated attention.
    pub fn sigmoid_gate(x: impl Into<View<'a>>, gate: impl Into<View<'a>>) -> Self {
        Self::new(Kind::SigmoidGate, x.into(), Some(gate.into()))
    }

    /// The norm of each head of 128 channels of `x`, times `silu(gate)`. One weight of 128 serves all the heads.
    pub fn gated_head_norm(norm: RmsNorm<'a>, x: impl Into<View<'a>>, gate: impl Into<View<'a>>) -> Self {
        Self { norm, ..Self::new(Kind::GatedHeadNorm, x.into(), Some(gate.into())) }
    }

    /// Makes the norm multiply by `1 + weight`, as Gemma's does.
    pub fn one_plus_weight(self) -> Self {
        Self { plus_one: true, ..self }
    }

    /// Makes the norm of a row take `x` summed over the link's two ranks, and rounded to its own type, in the same launch.
    /// That gives the bits of an all-reduce followed by the norm.
    pub fn summed_over(self, link: &'a mut Link) -> Self {
        Self { link: Some(link), ..self }
    }

    /// Writes the result to `out`, in one launch.
    pub fn run(self, stream: &Stream, out: impl Into<ViewMut<'a>>) -> Result<()> {
        self.checked(stream, out.into())?.run(stream)
    }

    fn new(kind: Kind, x: View<'a>, z: Option<View<'a>>) -> Self {
        Self { kind, x, z, sum: None, norm: RmsNorm::new(0.0), plus_one: false, link: None }
    }

    pub(crate) fn checked(self, stream: &Stream, out: ViewMut<'a>) -> Result<Production<'a>> {
        let Self { kind, x, z, sum, norm, plus_one, link } = self;
        let names = match kind {
            Kind::RowNorm => ["x", "residual", "sum", "the result"],
            Kind::SiluMul => ["up", "gate", "", "the result"],
            Kind::SigmoidGate | Kind::GatedHeadNorm => ["x", "gate", "", "the result"],
        };
        crate::ops::require_alike(OP, stream, names, &[Some(x), z, sum.as_ref().map(ViewMut::view), Some(out.view())])?;
        let x = x.rows(OP)?;
        let z = z.map(|z| z.rows(OP)).transpose()?;
        let sum = sum.map(|sum| sum.rows(OP)).transpose()?;
        let (m, k) = (x.shape()[0], x.shape()[1]);
        require!(m.max(k) <= MAX_EXTENT, Shape, OP, "there are {m} rows of {k}; a side may be {MAX_EXTENT}");
        let normed = if kind == Kind::GatedHeadNorm { GROUP } else { k };
        require!(k.is_multiple_of(normed), Shape, OP, "rows are {k} long, which is no whole heads of {GROUP}");
        norm.0.check(OP, stream, normed)?;
        require!(kind != Kind::GatedHeadNorm || !norm.0.sigmoid_gate, Argument, OP, "a head's gate can only be SiLU");
        require!(!plus_one || norm.0.weight.is_some(), Argument, OP, "there is no norm's weight to add one to");
        if let Some(link) = link {
            require!(kind == Kind::RowNorm, Argument, OP, "only the norm of a whole row can be summed over a link");
            link.check(OP, stream, [m, k])?;
        }
        Ok(Production { producer: Self { kind, x, z, sum, norm, plus_one, link }, out: out.rows(OP)? })
    }

    /// What is added to the norm's weight.
    fn addend(&self) -> f32 {
        u8::from(self.plus_one).into()
    }
}

impl Production<'_> {
    /// Runs it alone.
    pub fn run(&mut self, stream: &Stream) -> Result<()> {
        match &stream.queue {
            _ if self.out.shape().contains(&0) => Ok(()),
            Queue::Cpu(cpu) => cpu::run(cpu, self),
            Queue::Gpu(queue) => prologue::gpu::produce(queue, self),
        }
    }
}
