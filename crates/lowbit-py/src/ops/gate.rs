//! The class `Gate`.

use pyo3::prelude::*;

use super::{OnDevice, Returned, chosen};
use crate::array::Array;
use crate::call::Call;
use crate::library::Kind;

/// The function that joins a gate and an up projection. Call it on two arrays, or give it as the `gate` of `linear`,
/// `merged_linear` or `expert_linear`.
#[pyclass(frozen, module = "lowbit")]
pub struct Gate(lowbit::Gate);

impl Gate {
    pub fn or_swiglu(gate: Option<&Self>) -> lowbit::Gate {
        gate.map_or(lowbit::Gate::SwiGlu, |gate| gate.0)
    }
}

#[pymethods]
impl Gate {
    /// `silu(gate) * up`.
    #[staticmethod]
    fn swiglu() -> Self {
        Self(lowbit::Gate::SwiGlu)
    }

    /// `gelu(gate) * up`, with the tanh approximation.
    #[staticmethod]
    fn geglu() -> Self {
        Self(lowbit::Gate::GeGlu)
    }

    /// gpt-oss's `g * sigmoid(alpha * g) * (u + 1)`, where `g = min(gate, limit)` and `u = clip(up, -limit, limit)`.
    #[staticmethod]
    #[pyo3(signature = (alpha = 1.702, limit = 7.0))]
    fn clamped_swiglu(alpha: f32, limit: f32) -> Self {
        Self(lowbit::Gate::ClampedSwiGlu { alpha, limit })
    }

    /// `gate * up` where the gate is above `threshold`, and zero elsewhere.
    #[staticmethod]
    #[pyo3(signature = (threshold = 0.0))]
    fn fat_relu(threshold: f32) -> Self {
        Self(lowbit::Gate::FatRelu { threshold })
    }

    /// `sigmoid(gate) * up`.
    #[staticmethod]
    fn sigmoid() -> Self {
        Self(lowbit::Gate::Sigmoid)
    }

    /// The result has the shape and type of `up`. `gate` broadcasts to it.
    #[pyo3(signature = (gate, up, *, device = None, out = None))]
    fn __call__<'py>(
        &self,
        gate: Array<'py>,
        up: Array<'py>,
        device: OnDevice,
        out: Option<Array<'py>>,
    ) -> Returned<'py> {
        let mut call = Call::new("gate", &up, chosen(device))?.with_out(&out);
        let (gate, input) = (call.input("gate", &gate)?, call.input("up", &up)?);
        call.produce(Kind::Same, &up.shape, |stream, out| self.0.run(stream, gate.view(), input.view(), out))
    }

    fn __repr__(&self) -> String {
        format!("<lowbit.Gate {:?}>", self.0)
    }
}
