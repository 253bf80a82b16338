//! The conformance suite: every op on any device, against plain f64 references.

pub use super::survey::kernels;
use crate::ops;
pub use crate::testing::{Case, Outcome, with_wave_order};

/// All cases.
pub fn cases() -> Vec<Case> {
    let families = [
        crate::weight::cases::cases,
        ops::embedding::cases::cases,
        ops::linear::cases::cases,
        ops::linear::cases::prologue::cases,
        ops::quantize::mxfp4::cases::cases,
        ops::linear::cases::producer::cases,
        ops::moe::experts::cases::cases,
        ops::norm::cases::cases,
        ops::attention::kv_append::cases::cases,
        ops::attention::flash::cases::cases,
        ops::attention::linear::cases::cases,
        ops::attention::delta::cases::cases,
        ops::attention::short_conv::cases::cases,
        ops::tensor::elementwise::cases::cases,
        ops::softmax::cases::cases,
        ops::sampling::cases::cases,
        ops::tensor::reduce::cases::cases,
        ops::moe::router::cases::cases,
        ops::tensor::resample::cases::cases,
        ops::tensor::matmul::cases::cases,
        ops::tensor::conv::cases::cases,
        ops::tensor::index::cases::cases,
        ops::tensor::sort::cases::cases,
        ops::train::cases::cases,
    ];
    families.iter().flat_map(|cases| cases()).collect()
}
