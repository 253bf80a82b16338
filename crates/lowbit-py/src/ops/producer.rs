//! The class `Producer`.

use lowbit::{RmsNorm, Stream, View};
use pyo3::prelude::*;

use super::{OnDevice, Returned, chosen, with};
use crate::array::Array;
use crate::call::{Call, Operand};
use crate::error::{Result, require};
use crate::library::Kind;
use crate::link::{Joined, Link};

/// A norm or a gate that `linear` applies to its `x` first. On a GPU it shares the launch that rotates or encodes `x`.
/// Call it on `x` for its result alone.
///
/// It holds its arrays, and reads them at each call. All but `weight` have the shape of `x`. With `one_plus_weight`, a
/// norm multiplies by `1 + weight`, as Gemma's does.
#[pyclass(frozen, module = "lowbit")]
pub struct Producer(Parts<Py<PyAny>>);

/// A producer whose arrays were looked at for one call.
pub type ProducerArrays<'py> = Parts<Array<'py>>;

pub struct Parts<T> {
    step: Step<T>,
    weight: Option<T>,
    eps: f32,
    one_plus_weight: bool,
    link: Option<Joined>,
}

enum Step<T> {
    RmsNorm,
    AddRmsNorm { residual: T, sum: T },
    SiluMul { gate: T },
    SigmoidGate { gate: T },
    GatedHeadNorm { gate: T },
}

#[pymethods]
impl Producer {
    /// The RMS norm of `x`.
    #[staticmethod]
    #[pyo3(signature = (weight = None, eps = 1e-6, *, one_plus_weight = false))]
    fn rms_norm(weight: Option<Py<PyAny>>, eps: f32, one_plus_weight: bool) -> Self {
        Self(Parts { step: Step::RmsNorm, weight, eps, one_plus_weight, link: None })
    }

    /// The RMS norm of `x + residual`. The new residual is written to `sum`, which is another array than the old.
    #[staticmethod]
    #[pyo3(signature = (residual, sum, weight = None, eps = 1e-6, *, one_plus_weight = false))]
    fn add_rms_norm(
        residual: Py<PyAny>,
        sum: Py<PyAny>,
        weight: Option<Py<PyAny>>,
        eps: f32,
        one_plus_weight: bool,
    ) -> Self {
        Self(Parts { step: Step::AddRmsNorm { residual, sum }, weight, eps, one_plus_weight, link: None })
    }

    /// `silu(gate) * x`.
    #[staticmethod]
    fn silu_mul(gate: Py<PyAny>) -> Self {
        Self(Parts { step: Step::SiluMul { gate }, weight: None, eps: 0.0, one_plus_weight: false, link: None })
    }

    /// `x * sigmoid(gate)`.
    #[staticmethod]
    fn sigmoid_gate(gate: Py<PyAny>) -> Self {
        Self(Parts { step: Step::SigmoidGate { gate }, weight: None, eps: 0.0, one_plus_weight: false, link: None })
    }

    /// The RMS norm of each head of 128 channels of `x`, times `silu(gate)`. One `weight` of 128 serves all the heads.
    #[staticmethod]
    #[pyo3(signature = (gate, weight = None, eps = 1e-6, *, one_plus_weight = false))]
    fn gated_head_norm(gate: Py<PyAny>, weight: Option<Py<PyAny>>, eps: f32, one_plus_weight: bool) -> Self {
        Self(Parts { step: Step::GatedHeadNorm { gate }, weight, eps, one_plus_weight, link: None })
    }

    /// This norm of a row, for `x` summed over the two ranks of `link`, in the same launch.
    fn summed_over(&self, py: Python, link: &Link) -> Result<Self> {
        let is_norm = matches!(self.0.step, Step::RmsNorm | Step::AddRmsNorm { .. });
        require!(is_norm, PyValueError, "only the norm of a whole row can be summed over a link");
        Ok(Self(Parts { link: Some(link.joined()?), ..self.0.map(|_, object| Ok(object.clone_ref(py)))? }))
    }

    /// The result has the shape and type of `x`.
    #[pyo3(signature = (x, *, device = None, out = None))]
    fn __call__<'py>(&self, x: Array<'py>, device: OnDevice, out: Option<Array<'py>>) -> Returned<'py> {
        let arrays = self.arrays(x.object.py())?;
        let mut call = Call::new("producer", &x, chosen(device))?.with_out(&out);
        let input = call.rows("x", &x)?;
        let mut operands = arrays.operands(&mut call)?;
        let mut result = call.result(Kind::Same, &x.shape)?;
        call.run(|stream| operands.apply(stream, input.view(), |producer| producer.run(stream, result.view_mut()?)))?;
        operands.write_back(&mut call)?;
        call.finish(result)
    }
}

impl Producer {
    pub fn arrays<'py>(&self, py: Python<'py>) -> Result<ProducerArrays<'py>> {
        self.0.map(|_, object| Array::new(object.bind(py).clone()))
    }
}

impl<T> Parts<T> {
    /// Converts each array, which comes with its name.
    fn map<'a, U>(&'a self, mut convert: impl FnMut(&'static str, &'a T) -> Result<U>) -> Result<Parts<U>> {
        let step = match &self.step {
            Step::RmsNorm => Step::RmsNorm,
            Step::AddRmsNorm { residual, sum } => {
                Step::AddRmsNorm { residual: convert("residual", residual)?, sum: convert("sum", sum)? }
            }
            Step::SiluMul { gate } => Step::SiluMul { gate: convert("gate", gate)? },
            Step::SigmoidGate { gate } => Step::SigmoidGate { gate: convert("gate", gate)? },
            Step::GatedHeadNorm { gate } => Step::GatedHeadNorm { gate: convert("gate", gate)? },
        };
        let weight = self.weight.as_ref().map(|weight| convert("the norm's weight", weight)).transpose()?;
        Ok(Parts { step, weight, eps: self.eps, one_plus_weight: self.one_plus_weight, link: self.link.clone() })
    }
}

impl<'py> ProducerArrays<'py> {
    pub fn operands<'a>(&'a self, call: &mut Call<'a, 'py>) -> Result<Parts<Operand>> {
        self.map(|name, array| if name == "sum" { call.in_place(name, array) } else { call.rows(name, array) })
    }
}

impl Parts<Operand> {
    /// Calls `run` with the op that applies it to `x` on this stream.
    pub fn apply(
        &mut self,
        stream: &Stream,
        x: View,
        run: impl FnOnce(lowbit::Producer) -> lowbit::Result<()>,
    ) -> lowbit::Result<()> {
        let mut link = self.link.as_ref().map(|link| link.on(stream)).transpose()?;
        let norm = with(RmsNorm::new(self.eps), self.weight.as_ref().map(Operand::view), RmsNorm::weight);
        let op = match &mut self.step {
            Step::RmsNorm => lowbit::Producer::rms_norm(norm, x),
            Step::AddRmsNorm { residual, sum } => {
                lowbit::Producer::add_rms_norm(norm, x, residual.view(), sum.view_mut()?)
            }
            Step::SiluMul { gate } => lowbit::Producer::silu_mul(gate.view(), x),
            Step::SigmoidGate { gate } => lowbit::Producer::sigmoid_gate(x, gate.view()),
            Step::GatedHeadNorm { gate } => lowbit::Producer::gated_head_norm(norm, x, gate.view()),
        };
        let op = if self.one_plus_weight { op.one_plus_weight() } else { op };
        run(with(op, link.as_deref_mut(), lowbit::Producer::summed_over))
    }

    pub fn write_back(self, call: &mut Call) -> Result<()> {
        if let Step::AddRmsNorm { sum, .. } = self.step { call.write_back(sum) } else { Ok(()) }
    }
}
