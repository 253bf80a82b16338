use lowbit_formats::{Format, Scale, fp8};

use crate::{assert_refused, noise};

/// By OCP's definition.
fn e4m3(code: u8) -> f32 {
    let exponent = i32::from(code >> 3 & 15);
    let fraction = f32::from(code & 7) / 8.0;
    let magnitude = if exponent == 0 { fraction / 64.0 } else { (1.0 + fraction) * 2_f32.powi(exponent - 7) };
    if code < 128 { magnitude } else { -magnitude }
}

#[test]
fn each_code_meets_the_scale_that_covers_it() {
    let shape @ [rows, columns] = [5, 320];
    let all_codes = (0..=255).chain(noise(rows * columns - 256));
    let codes = Vec::from_iter(all_codes.map(|code| if code & 0x7F == 0x7F { code - 1 } else { code }));
    for covered @ [height, width] in [shape, [1, columns], [2, 128], [128, 64], [1, 333]] {
        let across = columns.div_ceil(width);
        let scales = Vec::from_iter((0..rows.div_ceil(height) * across).map(|at| 1e-4 * (at as f32 + 0.7)));
        let value = |at: usize| e4m3(codes[at]) * scales[at / columns / height * across + at % columns / width];
        let weight = fp8::import("up", shape, &codes, &scales, covered).unwrap();
        assert_eq!(weight.data().to_f32(), Vec::from_iter((0..codes.len()).map(value)), "{covered:?}");
    }
}

#[test]
fn the_encoder_rounds_to_nearest_even() {
    for code in 0..0x7E {
        let (low, high) = (e4m3(code), e4m3(code + 1));
        let middle = low.midpoint(high);
        let mut values = [448.0; 64];
        values[..4].copy_from_slice(&[low, middle.next_down(), middle, -middle.next_up()]);
        let mut block = [0; 68];
        Format::Fp8.encode(&values, &mut block).unwrap();
        assert_eq!(block[4..8], [code, code, code + code % 2, 0x81 + code]);
    }
}

#[test]
fn what_it_cannot_hold_is_refused() {
    let import = |codes: &[u8], scales: &[f32], width| fp8::import("up", [2, 64], codes, scales, [1, width]);
    assert_refused(import(&[[0; 64], [0xFF; 64]].concat(), &[1.0; 2], 64), &["\"up\"", "row 1 has a NaN"]);
    assert_refused(import(&[0; 128], &[1.0, f32::INFINITY], 64), &["scale 1 is not finite"]);
    assert_refused(import(&[0; 128], &[1.0; 4], 32), &["covers 32 columns"]);
    assert_refused(import(&[0; 128], &[1.0], 64), &["2 scales"]);
    assert_refused(import(&[0; 127], &[1.0; 2], 64), &["128 codes"]);
    assert_refused(fp8::import("up", [1, 96], &[0; 96], &[1.0], [1, 96]), &["96 values", "64"]);
    assert_refused(Format::Fp8.unpack(&[0; 68], &mut [0; 64], &mut [Scale::default(); 2]), &["are floats"]);
}
