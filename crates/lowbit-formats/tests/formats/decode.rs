use lowbit_formats::{Format, Scale, TensorData, gguf, safetensors};

use crate::{assert_refused, bytes_of, data, ggml_formats};

#[test]
fn every_format_decodes_and_unpacks_to_the_bits_of_ggml() {
    let blocks = gguf::open(data("blocks.gguf")).unwrap();
    let expected = safetensors::open(data("expected.safetensors")).unwrap();
    assert_eq!(ggml_formats().count(), 26);
    for format in ggml_formats() {
        let tensor = blocks.tensor(format.name()).unwrap();
        let expected = expected.tensor(format.name()).unwrap();
        assert_eq!((tensor.format(), tensor.shape()), (format, &[8, 512][..]));
        assert!(bytes_of(&tensor.to_f32()) == expected.bytes(), "{format}");

        let mut codes = vec![-1; 4096];
        let mut scales = vec![Scale::default(); 4096 / format.group_len()];
        format.unpack(tensor.bytes(), &mut codes, &mut scales).unwrap();
        let mut alone = vec![Scale::default(); scales.len()];
        format.unpack_scales(tensor.bytes(), &mut alone).unwrap();
        assert_eq!(alone, scales, "{format}");
        assert_eq!(scales.iter().any(|scale| scale.offset != 0.0), format.has_offset(), "{format}");
        let value = |(i, &code): (usize, &i8)| {
            let Scale { factor, offset } = scales[i / format.group_len()];
            factor * f32::from(code) - offset
        };
        assert!(bytes_of(&Vec::from_iter(codes.iter().enumerate().map(value))) == expected.bytes(), "{format}");
    }
}

#[test]
fn dense_bytes_need_no_alignment() {
    let values: Vec<f32> = (-150..150_i16).map(|i| f32::from(i) / 4.0).collect();
    for format in [Format::F32, Format::F16, Format::Bf16] {
        let mut bytes = vec![0; 1 + format.row_bytes(300).unwrap()];
        format.encode(&values, &mut bytes[1..]).unwrap();
        assert_eq!(TensorData::new("t", format, &[3, 100], &bytes[1..]).unwrap().to_f32(), values);
    }
}

#[test]
fn the_extreme_scales_of_mxfp4_are_those_of_ggml() {
    for (byte, exponent) in [(0, -128), (1, -127), (2, -126), (255, 127)] {
        let (mut block, mut values) = ([0x11; 17], [0.0; 32]);
        block[0] = byte;
        Format::Mxfp4.decode(&block, &mut values).unwrap();
        assert_eq!(values, [2_f64.powi(exponent) as f32; 32]);
    }
}

#[test]
fn names_and_ids_lead_back_to_their_formats() {
    for &format in Format::ALL {
        assert_eq!(format.to_string().to_uppercase().parse::<Format>().unwrap(), format);
        assert!(format.ggml_id().is_none_or(|id| Format::from_ggml_id(id) == Some(format)));
    }
    assert_refused("q4_k_m".parse::<Format>(), &["\"q4_k_m\"", "q4_k, q5_k"]);
}

#[test]
fn lengths_that_disagree_are_refused() {
    assert_refused(Format::Q4K.row_bytes(576), &["576", "q4_k", "256"]);
    assert_refused(Format::F32.row_bytes(usize::MAX), &["overflows"]);
    assert_refused(Format::Q4_0.decode(&[0; 17], &mut [0.0; 32]), &["18 bytes", "17"]);
    assert_refused(Format::Q4_0.encode(&[0.0; 32], &mut [0; 19]), &["18 bytes", "19"]);
    assert_refused(Format::Q4_0.unpack(&[0; 18], &mut [0; 32], &mut []), &["1 scales"]);
    assert_refused(Format::F16.unpack(&[0; 2], &mut [0], &mut [Scale::default()]), &["not a block format"]);
    assert_refused(TensorData::new("t", Format::Q4_0, &[2, 16], &[0; 18]), &["\"t\"", "16 values"]);
    assert_refused(TensorData::new("t", Format::F32, &[1; 9], &[0; 4]), &["rank 9"]);
    assert_refused(TensorData::new("t", Format::F32, &[usize::MAX, 2, 0], &[]), &["overflows"]);
}

#[test]
fn empty_tensors_and_scalars_work() {
    for shape in [[0, 256], [3, 0]] {
        let tensor = TensorData::new("t", Format::F16, &shape, &[]).unwrap();
        assert_eq!((tensor.to_f32(), tensor.encode(Format::Q4K).unwrap()), (vec![], vec![]));
        assert_eq!(tensor.encode_with_importance(Format::Q4K, &vec![1.0; shape[1]]).unwrap().len(), 0);
    }
    assert_eq!(TensorData::new("t", Format::F16, &[], &[0, 0x3C]).unwrap().to_f32(), [1.0]);
}
