use lowbit_formats::{Format, Result, TensorData, gguf, nvfp4};

use crate::{assert_refused, bytes_of, dense, noise};

const SHAPE: [usize; 3] = [3, 4, 128];

/// A stack whose matrices are of these magnitudes.
fn weights(magnitudes: [f32; 3]) -> Vec<f32> {
    let value = |(at, byte): (usize, u8)| (f32::from(byte) - 127.5) / 128.0 * magnitudes[at / 512];
    noise(3 * 512).into_iter().enumerate().map(value).collect()
}

fn relative_error(got: &[f32], want: &[f32]) -> f32 {
    let lost: f32 = got.iter().zip(want).map(|(got, want)| (got - want).powi(2)).sum();
    (lost / want.iter().map(|want| want * want).sum::<f32>()).sqrt()
}

fn file_with(blocks: &[u8], scales: &[f32]) -> Result<gguf::File> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("m.gguf");
    let bytes = bytes_of(scales);
    let tensors =
        [TensorData::new("up.weight", Format::Nvfp4, &SHAPE, blocks)?, dense("up.scale", &[scales.len()], &bytes)];
    let mut writer = gguf::Writer::create(&path, &gguf::Metadata::new(), tensors.map(Into::into))?;
    tensors.into_iter().try_for_each(|tensor| writer.write(tensor))?;
    writer.finish()?;
    gguf::open(path)
}

#[test]
fn weights_of_any_size_keep_their_digits_through_a_file() {
    let values = weights([1e-4, 0.02, 5e4]);
    let scaled = dense("up", &SHAPE, &bytes_of(&values)).encode(Format::Nvfp4Scaled).unwrap();
    let scaled = TensorData::new("up", Format::Nvfp4Scaled, &SHAPE, &scaled).unwrap();
    let (blocks, scales) = nvfp4::split(scaled).unwrap();
    let file = file_with(&blocks, &scales).unwrap();
    let read = file.tensor("up.weight").unwrap();
    assert!(read.has_scales() && read.bytes() == blocks);
    let decoded = read.to_f32();
    assert_eq!(decoded, scaled.to_f32());
    assert_eq!(read.encode(Format::F32).unwrap(), bytes_of(&decoded));
    assert!(decoded.chunks(512).zip(values.chunks(512)).all(|(got, want)| relative_error(got, want) < 0.1));
    assert_eq!(nvfp4::split(read.joined().unwrap().data()).unwrap(), (blocks.clone(), scales));

    assert_refused(file_with(&blocks, &[1.0]), &["m.gguf", "takes 3 f32", "up.scale"]);
}

#[test]
fn a_block_far_below_the_rest_is_rounded_under_their_scale() {
    let values = weights([1.0, 1e-4, 1e-9]);
    let scaled = dense("up", &[12, 128], &bytes_of(&values)).encode(Format::Nvfp4Scaled).unwrap();
    let (blocks, scales) =
        nvfp4::split(TensorData::new("up", Format::Nvfp4Scaled, &[12, 128], &scaled).unwrap()).unwrap();
    let scales = bytes_of(&scales);
    let plain = TensorData::new("up", Format::Nvfp4, &[12, 128], &blocks).unwrap();
    let decoded = plain.with_scales(dense("scale", &[1], &scales)).unwrap().to_f32();
    assert!(relative_error(&decoded[512..1024], &values[512..1024]) < 0.2);
    assert!(decoded[1024..].iter().all(|&value| value == 0.0));
}

#[test]
fn the_scale_is_left_out_only_where_that_changes_nothing() {
    for (magnitude, expected) in [(1.0, Format::Nvfp4), (0.02, Format::Nvfp4Scaled), (1e4, Format::Nvfp4Scaled)] {
        let bytes = bytes_of(&weights([magnitude; 3]));
        let encode = |format| dense("up", &SHAPE, &bytes).encode(format);
        let decode = |format, blocks: Vec<u8>| TensorData::new("up", format, &SHAPE, &blocks).unwrap().to_f32();
        let (format, blocks) = nvfp4::scaled_if_needed(Format::Nvfp4, encode).unwrap();
        assert_eq!(format, expected);
        assert_eq!(decode(format, blocks), decode(Format::Nvfp4Scaled, encode(Format::Nvfp4Scaled).unwrap()));
    }
}

#[test]
fn a_checkpoint_with_a_bad_scale_is_refused() {
    assert_refused(nvfp4::import("up", [1, 64], &[0; 32], &[1, 2, 0x7F, 3], 1.0), &["\"up\"", "scale 2"]);
    assert_refused(nvfp4::import("up", [1, 64], &[0; 32], &[0x81; 4], 1.0), &["negative"]);
    assert_refused(nvfp4::import("up", [1, 64], &[0; 32], &[1; 4], f32::INFINITY), &["inf"]);
    assert_refused(nvfp4::import("up", [1, 64], &[0; 31], &[1; 4], 1.0), &["32 bytes of codes"]);
}
