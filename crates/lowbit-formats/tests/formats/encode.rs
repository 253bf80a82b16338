use lowbit_formats::{Format, TensorData, safetensors};
use proptest::prelude::*;

use crate::{assert_refused, block_formats, bytes_of, data, dense, ggml_formats, seeded};

fn source() -> Vec<f32> {
    safetensors::open(data("expected.safetensors")).unwrap().tensor("source").unwrap().to_f32()
}

fn decoded(format: Format, bytes: &[u8]) -> Vec<f32> {
    let len = bytes.len() / format.block_bytes() * format.block_len();
    TensorData::new("t", format, &[len], bytes).unwrap().to_f32()
}

fn encoded(format: Format, values: &[f32]) -> Vec<u8> {
    let mut bytes = vec![0xAA; format.row_bytes(values.len()).unwrap()];
    format.encode(values, &mut bytes).unwrap();
    bytes
}

fn round_trip(format: Format, values: &[f32]) -> Vec<f32> {
    decoded(format, &encoded(format, values))
}

fn weighted_rms(a: &[f32], b: &[f32], weights: &[f32]) -> f64 {
    let terms = a.iter().zip(b).zip(weights.iter().cycle());
    (terms.map(|((&a, &b), &w)| f64::from(w) * (f64::from(a) - f64::from(b)).powi(2)).sum::<f64>() / a.len() as f64)
        .sqrt()
}

fn rms(a: &[f32], b: &[f32]) -> f64 {
    weighted_rms(a, b, &[1.0])
}

#[test]
fn no_encoder_is_worse_than_that_of_ggml() {
    let theirs: serde_json::Value =
        serde_json::from_slice(&std::fs::read(data("encoder-errors.json")).unwrap()).unwrap();
    let source = source();
    let mut worse = Vec::new();
    for format in ggml_formats() {
        let values = round_trip(format, &source);
        let theirs = &theirs["types"][format.name()];
        let rows = source.chunks(512).zip(values.chunks(512)).map(|(source, values)| rms(source, values));
        for (row, ours) in rows.enumerate() {
            let theirs = theirs["rmse_by_row"][row].as_f64().unwrap();
            if ours.is_nan() || ours > 1.02 * theirs {
                worse.push(format!("{format}, row {row}: {ours:.3e} against {theirs:.3e}"));
            }
        }
    }
    assert!(worse.is_empty(), "{worse:#?}");
}

#[test]
fn values_that_a_format_holds_come_back_exactly() {
    for format in [Format::Q4_0, Format::Q5_0, Format::Q4_1, Format::Mxfp4, Format::Tq1_0, Format::Q1_0] {
        assert_eq!(round_trip(format, &[1.0; 256]), [1.0; 256], "{format}");
    }
    let ternary: Vec<f32> = (0..512_i16).map(|i| f32::from(i % 17 % 3 - 1) * 0.375).collect();
    for format in [Format::Tq1_0, Format::Tq2_0, Format::Q2_0, Format::Mxfp4, Format::Nvfp4] {
        assert_eq!(round_trip(format, &ternary), ternary, "{format}");
    }
}

#[test]
fn importance_lowers_the_error_that_it_weighs() {
    let source = &source()[..2048];
    let importance: Vec<f32> = (0..512).map(|column| if column % 11 == 0 { 5e4 } else { 1e3 }).collect();
    let bytes = bytes_of(source);
    // The scale of an 8-bit format is not searched for.
    for format in block_formats().filter(|format| format.bits_per_value() < 8.0) {
        let weighted = dense("t", &[4, 512], &bytes).encode_with_importance(format, &importance).unwrap();
        let error = |values: Vec<f32>| weighted_rms(source, &values, &importance);
        assert!(error(decoded(format, &weighted)) < error(round_trip(format, source)), "{format}");
    }
}

#[test]
fn each_expert_has_its_own_importance() {
    let values: Vec<f32> = source()[..2048].iter().cycle().take(3 * 5 * 768).copied().collect();
    let mut importance: Vec<f32> = (0..3 * 768_u16).map(|i| f32::from(i % 37).powi(2)).collect();
    importance[768..2 * 768].fill(0.0);
    let bytes = bytes_of(&values);
    let expert =
        |(bytes, importance)| dense("t", &[5, 768], bytes).encode_with_importance(Format::Q3K, importance).unwrap();
    let apart: Vec<_> = bytes.chunks(5 * 768 * 4).zip(importance.chunks(768)).map(expert).collect();
    let stack = dense("experts", &[3, 5, 768], &bytes);
    assert_eq!(stack.encode_with_importance(Format::Q3K, &importance).unwrap(), apart.concat());
    assert_eq!(apart[1], encoded(Format::Q3K, &values[5 * 768..][..5 * 768]));

    assert_refused(stack.encode_with_importance(Format::Q3K, &importance[1..]), &["experts", "2304 importance"]);
    importance[9] = -1.0;
    assert_refused(stack.encode_with_importance(Format::Q3K, &importance), &["column 9"]);
}

#[test]
fn a_weight_that_does_not_fit_is_an_error_that_names_it() {
    for &format in Format::ALL {
        let holds_any_size =
            matches!(format, Format::F32 | Format::Bf16 | Format::Mxfp4 | Format::Fp8 | Format::Nvfp4Scaled);
        for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 1e12, -1e20, 3e38] {
            let mut values = vec![0.0; 17 * 256];
            values[4100] = bad;
            let result = dense("blk.0.up", &[17, 256], &bytes_of(&values)).encode(format);
            if bad.is_finite() && holds_any_size {
                assert!((decoded(format, &result.unwrap())[4100] / bad - 1.0).abs() < 0.25, "{format}");
            } else {
                assert_refused(result, &["blk.0.up", "value 4100", format.name()]);
            }
        }
    }
}

#[test]
fn a_nan_reaches_its_own_block_only() {
    for format in block_formats() {
        let len = format.block_len();
        let mut values = source()[..512].to_vec();
        let clean = round_trip(format, &values);
        values[3] = f32::NAN;
        let bytes = encoded(format, &values);
        let values = round_trip(format, &values);
        assert_eq!(values[len..], clean[len..], "{format}");
        match format {
            Format::Mxfp4 => assert_eq!(bytes[..17], [&[255][..], &[0; 16]].concat()),
            Format::Nvfp4 => assert_eq!(bytes[..36], [&[0x7F; 4][..], &[0; 32]].concat()),
            _ => assert!(values[..len].iter().all(|value| value.is_nan()), "{format}"),
        }
    }
    assert!(round_trip(Format::Bf16, &[f32::from_bits(0x7FFF_FFFF)])[0].is_nan());
}

#[test]
fn the_scale_of_a_tiny_mxfp4_block_does_not_wrap() {
    let values = [2_f64.powi(-127) as f32; 32];
    assert_eq!(encoded(Format::Mxfp4, &values)[0], 0);
    assert_eq!(round_trip(Format::Mxfp4, &values), values);
}

#[test]
fn q8_1_stores_the_sum_of_its_values() {
    let values: Vec<f32> = (96..128_u8).map(f32::from).collect();
    assert_eq!(decoded(Format::F16, &encoded(Format::Q8_1, &values)[..4]), [1.0, 3568.0]);
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn the_error_follows_the_bits(
        unit in prop::collection::vec(-1.0..1.0_f32, 256), exponent in -4..10, shift in -0.2..0.2_f32,
    ) {
        let values: Vec<f32> = unit.iter().map(|value| (value + shift) * 2_f32.powi(exponent)).collect();
        for format in block_formats() {
            let relative = rms(&values, &round_trip(format, &values)) / rms(&values, &[0.0; 256]);
            // Uniform values at b bits lose 2^−b; scales take up to a bit, and the rest is slack.
            let bits = match format {
                Format::Nvfp4Scaled => Format::Nvfp4.bits_per_value(),
                // A sign and four significant bits, and its exponent is worth one more.
                Format::Fp8 => 6.0,
                _ => format.bits_per_value(),
            };
            prop_assert!(relative < (1.5 - bits).exp2().min(0.6), "{format}: {relative}");
        }
    }

    #[test]
    fn finite_values_decode_to_finite_values_or_are_refused(
        unit in prop::collection::vec(prop_oneof![Just(0.0), Just(1.0), -1.0..1.0_f32], 256), exponent in -149..128,
    ) {
        let values: Vec<f32> = unit.iter().map(|&value| (f64::from(value) * 2_f64.powi(exponent)) as f32).collect();
        for &format in Format::ALL {
            match dense("t", &[256], &bytes_of(&values)).encode(format) {
                Ok(bytes) => {
                    let error = rms(&values, &decoded(format, &bytes));
                    prop_assert!(error < 0.8 * rms(&values, &[0.0; 256]) + 1e-3, "{format}: {error}");
                }
                Err(_) => prop_assert!(exponent > 10, "{format}"),
            }
        }
    }

    #[test]
    fn a_tensor_encodes_as_its_blocks_do(values in prop::collection::vec(-1.0..1.0_f32, 96), rows in 0..100_usize) {
        let halves = encoded(Format::Bf16, &values.repeat(rows));
        let tensor = TensorData::new("t", Format::Bf16, &[rows, 96], &halves).unwrap();
        for format in [Format::F32, Format::Bf16, Format::Q5_1] {
            prop_assert_eq!(tensor.encode(format).unwrap(), encoded(format, &tensor.to_f32()));
        }
    }
}
