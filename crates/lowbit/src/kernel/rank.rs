//! The order in which ops choose among values: a NaN is above every number, and the two zeros are equal.

/// An integer that is larger for a larger value.
pub(crate) fn rank(value: f32) -> i32 {
    let magnitude = value.abs().to_bits() as i32;
    match value {
        _ if value.is_nan() => i32::MAX,
        ..0.0 => -magnitude,
        _ => magnitude,
    }
}
