use lowbit_formats::{Format, Result, grid};

use crate::{assert_refused, noise};

fn round_trip(format: Format, scale: f32, zero: u8, codes: &[u8]) -> Result<Vec<f32>> {
    let mut block = vec![0xAA; format.block_bytes()];
    grid::pack(format, scale, zero, codes, &mut block)?;
    let mut values = vec![0.0; codes.len()];
    format.decode(&block, &mut values)?;
    Ok(values)
}

#[test]
fn a_grid_keeps_every_value() {
    let grids = [
        (Format::Int4, 15, 0..=15),
        (Format::Q5_0, 15, 0..=15),
        (Format::Q4_0, 15, 8..=8),
        (Format::Q8_0, 255, 128..=128),
        (Format::Int8, 255, 0..=255),
    ];
    for (format, largest, zeros) in grids {
        let mut codes = Vec::from_iter(noise(format.block_len()).into_iter().map(|byte| byte & largest));
        codes[..2].copy_from_slice(&[0, largest]);
        for zero in zeros {
            for scale in [2047.0 / 65536.0, -3.0 / 16_777_216.0, 65504.0, 0.0] {
                let expected = Vec::from_iter(codes.iter().map(|&code| scale * (f32::from(code) - f32::from(zero))));
                assert_eq!(round_trip(format, scale, zero, &codes).unwrap(), expected, "{format}");
            }
        }
    }
}

#[test]
fn int8_holds_a_scale_that_f16_does_not() {
    let codes = Vec::from_iter((0..32).map(|code| code % 16));
    for scale in [0.1, 1e-12, -7e9] {
        let expected = Vec::from_iter(codes.iter().map(|&code| scale * (f32::from(code) - 3.0)));
        assert_eq!(round_trip(Format::Int8, scale, 3, &codes).unwrap(), expected);
    }
    assert_refused(round_trip(Format::Int8, f32::NAN, 3, &codes), &["the scale NaN"]);
}

#[test]
fn what_would_be_rounded_is_refused() {
    for scale in [0.1, 1e-8, 65536.0, f32::INFINITY, f32::NAN] {
        assert_refused(round_trip(Format::Q4_0, scale, 8, &[0; 32]), &["no finite f16"]);
    }
    assert_refused(round_trip(Format::Q4_0, 1.0, 7, &[15; 32]), &["q4_0", "zero point 7"]);
    assert_refused(round_trip(Format::Int4, 1.0, 7, &[16; 128]), &["int4"]);
    assert_refused(round_trip(Format::Q4_1, 1.0, 7, &[1; 32]), &["q4_1"]);
    assert_refused(round_trip(Format::Q4_0, 1.0, 8, &[1; 31]), &["32 codes"]);
}
