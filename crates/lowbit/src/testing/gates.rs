//! The gate functions in f64, for the cases of every op that takes one.

use std::f64::consts::FRAC_2_PI;

use crate::Gate;

/// Each function but the default, with settings that Gaussian inputs fall on both sides of.
pub(crate) const OTHER_GATES: [(&str, Gate); 4] = [
    ("geglu", Gate::GeGlu),
    ("clamped-swiglu", Gate::ClampedSwiGlu { alpha: 1.702, limit: 1.25 }),
    ("fatrelu", Gate::FatRelu { threshold: 0.031_25 }),
    ("sigmoid", Gate::Sigmoid),
];

pub(crate) fn gate_in_f64(function: Gate, gate: f64, up: f64) -> f64 {
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    match function {
        Gate::SwiGlu => gate * sigmoid(gate) * up,
        Gate::GeGlu => gate / 2.0 * (1.0 + (FRAC_2_PI.sqrt() * (gate + 0.044715 * gate.powi(3))).tanh()) * up,
        Gate::ClampedSwiGlu { alpha, limit } => {
            let limit = f64::from(limit);
            let gate = gate.clamp(f64::NEG_INFINITY, limit);
            gate * sigmoid(f64::from(alpha) * gate) * (up.clamp(-limit, limit) + 1.0)
        }
        Gate::FatRelu { threshold } => gate * f64::from(gate > threshold.into()) * up,
        Gate::Sigmoid => sigmoid(gate) * up,
    }
}
