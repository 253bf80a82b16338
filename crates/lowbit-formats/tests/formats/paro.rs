use std::f32::consts::FRAC_PI_2;

use half::f16;
use lowbit_formats::paro::{RotationData, export_weight, read_weight, weight_tensors};
use lowbit_formats::safetensors::RawInfo;
use lowbit_formats::{Format, TensorInfo, gguf};

use crate::{assert_refused, bytes_of, dense, noise, raw_file};

fn in_order(rounds: usize, k: usize) -> Vec<i16> {
    (0..rounds * k).map(|at| (at % 128) as i16).collect()
}

/// Bell-shaped values, of which every 37th is far out, in columns of several sizes.
fn weights(n: usize, k: usize) -> Vec<f32> {
    let bytes = noise(4 * n * k);
    let bell = bytes.chunks(4).map(|four| four.iter().map(|&byte| f32::from(byte) - 127.5).sum::<f32>() / 4096.0);
    bell.enumerate().map(|(at, w)| w * if at % 37 == 0 { 5.0 } else { 1.0 } * (1 + at % k % 3) as f32).collect()
}

fn squared_error(a: &[f32], b: &[f32], importance: &[f32]) -> f32 {
    a.iter().zip(b).zip(importance.iter().cycle()).map(|((a, b), weight)| weight * (a - b).powi(2)).sum()
}

#[test]
fn awq_arrays_decode_as_their_layout_says_and_come_back() {
    let (n, k) = (96, 256);
    for format in [Format::Int4, Format::Int5] {
        let stored = |info: RawInfo| {
            let mut bytes = noise(info.byte_len().unwrap());
            bytes.iter_mut().filter(|_| info.dtype == "f16").for_each(|byte| *byte &= 0xBF);
            (info, bytes)
        };
        let tensors = Vec::from_iter(weight_tensors("m", format, [n, k]).unwrap().into_iter().map(stored));
        let array = |name: &str| tensors.iter().find(|(info, _)| info.name == name).map(|(_, bytes)| bytes);
        let word = |name: &str, at: usize| array(name).map_or(0, |bytes| u32::from_le_bytes(bytes.as_chunks().0[at]));
        let number = |name: &str, row: usize, output: usize| {
            let nibble = [0, 2, 4, 6, 1, 3, 5, 7].iter().position(|&of| of == output % 8).unwrap();
            let low = word(name, (row * n + output) / 8) >> (4 * nibble) & 15;
            (low + 16 * (word(&format!("{name}_hi"), (row * n + output) / 32) >> (output % 32) & 1)) as f32
        };
        let value = |at: usize| {
            let output = at / k;
            let input = at % k;
            let scale = f16::from_le_bytes(array("m.scales").unwrap().as_chunks().0[input / 128 * n + output]);
            scale.to_f32() * (number("m.qweight", input, output) - number("m.qzeros", input / 128, output))
        };
        let weight = read_weight(&raw_file(&tensors), "m", format, [n, k]).unwrap();
        assert_eq!(weight.data().to_f32(), Vec::from_iter((0..n * k).map(value)), "{format}");
        assert!(export_weight(weight.data()).unwrap().iter().eq(tensors.iter().map(|(_, bytes)| bytes)), "{format}");

        assert_refused(read_weight(&raw_file(&tensors), "m", format, [32, k]), &["m.scales", "not f16 [2, 32]"]);
        assert_refused(read_weight(&raw_file(&tensors[..2]), "m", format, [n, k]), &["m.qzeros"]);
        let mut spoiled = tensors.clone();
        spoiled[0].1[7] = 0x7C;
        assert_refused(read_weight(&raw_file(&spoiled), "m", format, [n, k]), &["scale 3"]);
    }
    assert_refused(weight_tensors("m", Format::Int4, [8, 576]), &["576", "128"]);
    assert_refused(weight_tensors("m", Format::Int5, [8, 128]), &["multiple of 32"]);
}

#[test]
fn gguf_has_no_place_for_int4() {
    let folder = tempfile::tempdir().unwrap();
    let tensor = TensorInfo::new("t", Format::Int4, &[128]);
    assert_refused(
        gguf::Writer::create(folder.path().join("a"), &gguf::Metadata::new(), [tensor]),
        &["int4 in a GGUF"],
    );
}

#[test]
fn the_integer_grids_beat_rounding_over_the_whole_range() {
    let values = weights(16, 256);
    for (format, top) in [(Format::Int4, 15.0), (Format::Int5, 31.0)] {
        let rounded = Vec::from_iter(values.chunks(128).flat_map(|group| {
            let (low, high) = group.iter().fold((0f32, 0f32), |(low, high), &w| (low.min(w), high.max(w)));
            let scale = (high - low) / top;
            let zero = -(low / scale).round();
            group.iter().map(move |w| scale * (((w / scale).round() + zero).clamp(0.0, top) - zero))
        }));
        let mut bytes = vec![0; format.row_bytes(values.len()).unwrap()];
        let mut decoded = values.clone();
        format.encode(&values, &mut bytes).unwrap();
        format.decode(&bytes, &mut decoded).unwrap();
        assert!(squared_error(&values, &decoded, &[1.0]) < squared_error(&values, &rounded, &[1.0]), "{format}");
    }
}

#[test]
fn a_quarter_turn_follows_the_scales() {
    let mut row = [0.0; 128];
    let mut pairs = in_order(1, 128);
    (row[5], row[0]) = (0.5, 1.0);
    pairs.swap(0, 5);
    pairs.swap(1, 5);
    RotationData::new(&[2.0; 128], &pairs, &[FRAC_PI_2; 64]).unwrap().apply(&mut row).unwrap();
    assert_eq!([row[5], row[0]].map(f32::round), [2.0, -1.0]);
}

#[test]
fn a_rotation_that_is_none_is_refused() {
    let new =
        |rounds: usize, k: usize, pairs: &[i16]| RotationData::new(&vec![1.0; k], pairs, &vec![0.0; rounds * k / 2]);
    for bad in [3, 128, -1] {
        let mut pairs = in_order(2, 256);
        pairs[256 + 128 + 7] = bad;
        assert_refused(new(2, 256, &pairs), &["round 1, group 1", "permutation"]);
    }
    assert_refused(new(1, 192, &in_order(1, 192)), &["192", "128"]);
    assert_refused(new(0, 128, &[]), &["krot is 0"]);
    assert_refused(new(9, 128, &in_order(9, 128)), &["krot is 9"]);
    assert_refused(new(1, 128, &in_order(2, 128)), &["128 angles"]);
    assert_refused(RotationData::new(&[1.0; 128], &in_order(1, 128), &[f32::NAN; 64]), &["theta", "NaN"]);
}

#[test]
fn a_fitted_rotation_lowers_the_error_and_survives_a_file() {
    let (n, k) = (256, 256);
    let values = weights(n, k);
    let uneven = Vec::from_iter((0..k).map(|at| if at % 29 == 0 { 100.0 } else { 1.0 }));
    let bytes = bytes_of(&values);
    let weight = dense("w", &[n, k], &bytes);
    for importance in [vec![1.0; k], uneven] {
        let rotation = RotationData::fit(&[weight], Some(&importance)).unwrap();
        let encoded = rotation.encode(weight, Format::Int4, Some(&importance)).unwrap();
        let restored = rotation.restore(encoded.data()).unwrap().data().to_f32();
        let mut plain = values.clone();
        Format::Int4.decode(&weight.encode_with_importance(Format::Int4, &importance).unwrap(), &mut plain).unwrap();
        let [with, without] = [&restored, &plain].map(|decoded| squared_error(&values, decoded, &importance));
        assert!(with < 0.5 * without, "{with} against {without}");

        let x = &values[..k];
        let mut rotated = values[..k].to_vec();
        rotation.apply(&mut rotated).unwrap();
        let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
        assert!((dot(&rotated, &encoded.data().to_f32()) / dot(x, &restored) - 1.0).abs() < 1e-5);

        let file = raw_file(&Vec::from_iter(RotationData::tensors("m.", 8, k).into_iter().zip(rotation.export())));
        assert_eq!(RotationData::read(&file, "m.", 8, k).unwrap(), rotation);
        assert_refused(RotationData::read(&file, "m.", 4, k), &["m.pairs", "not i16 [4, 256]"]);
    }
}

#[test]
fn zeros_can_be_fitted_and_a_nan_is_named() {
    let mut values = vec![0.0; 3 * 128];
    values[200] = f32::NAN;
    let bytes = bytes_of(&values);
    let weight = dense("w", &[3, 128], &bytes);
    assert_refused(
        RotationData::fit(&[weight], None).unwrap().encode(weight, Format::Int4, None),
        &["\"w\"", "value 200"],
    );
    assert_refused(RotationData::fit(&[dense("w", &[4, 96], &bytes)], None), &["128 divides"]);
}

#[test]
fn a_part_of_a_rotation_turns_its_channels_as_the_whole_does() {
    let pairs = Vec::from_iter((0..3 * 384).map(|at| (at * (2 * (at / 128) + 1) % 128) as i16));
    let whole = RotationData::new(&weights(1, 384), &pairs, &weights(3, 192)).unwrap();
    let mut row = weights(2, 192);
    let mut part = row[128..].to_vec();
    whole.part(128..384).unwrap().apply(&mut part).unwrap();
    whole.apply(&mut row).unwrap();
    assert_eq!(part, row[128..]);
    for columns in [0..0, 64..128, 0..192, 256..512] {
        assert!(whole.part(columns).unwrap_err().to_string().contains("no whole groups"));
    }
}
