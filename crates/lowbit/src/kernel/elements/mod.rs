//! Elements of any type of number, with any strides: what the general tensor ops are built on.
//!
//! An op converts its operands to one of three types to compute in, so its code does not grow with their number.

pub(crate) mod device;
pub(crate) mod host;
pub(crate) mod walk;

use crate::DType;

/// What to compute in: f32 or f64 if an input is a float or the result is `real`, and otherwise i64.
pub(crate) fn compute_type(inputs: impl IntoIterator<Item = DType>, out: DType, real: bool) -> DType {
    let mut is_real = real;
    let mut is_wide = out == DType::F64;
    for dtype in inputs {
        is_real |= !dtype.is_integer();
        is_wide |= dtype == DType::F64;
    }
    match (is_real, is_wide) {
        (false, _) => DType::I64,
        (true, false) => DType::F32,
        (true, true) => DType::F64,
    }
}
