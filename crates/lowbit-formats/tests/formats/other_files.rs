use std::fs;
use std::path::Path;

use lowbit_formats::{Error, Format, TensorData, TensorInfo, gguf, imatrix, safetensors};
use proptest::prelude::*;
use tempfile::tempdir;

use crate::gguf_files::{scratch, write as write_gguf};
use crate::{assert_refused, bytes_of, data, dense, seeded};

fn write(path: &Path, tensors: &[TensorData]) {
    let mut writer = safetensors::Writer::create(path, tensors.iter().copied().map(TensorInfo::from)).unwrap();
    tensors.iter().for_each(|&tensor| writer.write(tensor).unwrap());
    writer.finish().unwrap();
}

/// A mask of three bytes, which leaves the weight after it unaligned.
fn sample() -> Vec<u8> {
    let header = br#"{"__metadata__":{"format":"pt"},"w":{"dtype":"BF16","shape":[1,2],"data_offsets":[3,7]},
        "mask":{"dtype":"BOOL","shape":[3],"data_offsets":[0,3]}}"#;
    [&(header.len() as u64).to_le_bytes(), &header[..], &[1, 0, 1, 0x80, 0x3F, 0, 0xC0]].concat()
}

fn legacy_imatrix() -> Vec<u8> {
    let words = |words: [u32; 2]| words.map(u32::to_le_bytes).concat();
    [words([1, 2]), b"up".into(), words([4, 2]), bytes_of(&[2.0, 8.0])].concat()
}

#[test]
fn dequantized_tensors_are_read_by_the_reference_library() {
    let blocks = gguf::open(data("blocks.gguf")).unwrap();
    let (_folder, path) = scratch(&[]);
    let long = bytes_of(&Vec::from_iter((0..9001_u16).map(f32::from)));
    let tensors = Vec::from_iter(blocks.tensors().chain([dense("a \"name\"\n", &[9001], &long), dense("", &[0], &[])]));
    write(&path, &tensors);

    let bytes = fs::read(&path).unwrap();
    let file = ::safetensors::SafeTensors::deserialize(&bytes).unwrap();
    assert_eq!(file.len(), 28);
    for tensor in tensors {
        let view = file.tensor(tensor.name()).unwrap();
        assert!((view.shape(), view.data()) == (tensor.shape(), &bytes_of(&tensor.to_f32())), "{tensor:?}");
    }
}

#[test]
fn a_mask_does_not_stop_a_file_from_opening() {
    let file = safetensors::open(scratch(&sample()).1).unwrap();
    let weight = file.tensor("w").unwrap();
    assert_eq!((weight.format(), weight.shape(), weight.to_f32()), (Format::Bf16, &[1, 2][..], vec![1.0, -2.0]));
    assert_eq!((file.tensors().count(), Vec::from_iter(file.other_tensors())), (1, vec![("mask", "bool")]));
    assert!(file.contains("mask"));
    assert_refused(file.tensor("mask"), &["\"mask\"", "bool"]);
}

#[test]
fn a_cut_or_foreign_file_says_so() {
    let file = sample();
    for len in 0..file.len() {
        assert!(matches!(safetensors::open(scratch(&file[..len]).1).unwrap_err().root(), Error::Truncated { .. }));
    }
    assert_refused(safetensors::open(data("blocks.gguf")), &["not a safetensors file"]);
    assert_refused(safetensors::open(scratch(b"version https://git-lfs.github.com/spec/v1\n").1), &["Git LFS"]);
}

#[test]
fn a_folder_opens_whole_or_sharded() {
    let folder = tempdir().unwrap();
    let at = |name: &str| folder.path().join(name);
    let index =
        |map: &str| fs::write(at("model.safetensors.index.json"), format!("\u{FEFF}{{\"weight_map\":\r\n{map}}}"));
    let values = || safetensors::open(&folder).map(|file| Vec::from_iter(file.tensors().flat_map(|t| t.to_f32())));
    let bytes = bytes_of(&[1.0, 2.0]);
    assert_refused(values(), &["neither model.safetensors"]);

    write(&at("1.safetensors"), &[dense("a", &[1], &bytes[..4])]);
    index(r#"{"a": "1.safetensors", "b": "1.safetensors"}"#).unwrap();
    assert_refused(values(), &["1.safetensors", "no tensor \"b\""]);
    index(r#"{"a": "../1.safetensors"}"#).unwrap();
    assert_refused(values(), &["not a file in the model's folder"]);
    index(r#"{"b": "2.safetensors", "a": "1.safetensors"}"#).unwrap();
    assert_refused(values(), &["2.safetensors"]);
    write(&at("2.safetensors"), &[dense("b", &[1], &bytes[4..])]);
    assert_eq!(values().unwrap(), [1.0, 2.0]);

    fs::rename(at("2.safetensors"), at("model.safetensors")).unwrap();
    assert_eq!(values().unwrap(), [2.0]);
}

#[test]
fn an_importance_matrix_of_either_layout_gives_means() {
    let (_folder, path) = scratch(&legacy_imatrix());
    assert_eq!(imatrix::open(&path).unwrap().get("up").unwrap(), [0.5, 2.0]);

    let sums = bytes_of(&[2.0, 8.0, 0.0, 0.0, 3.0, 6.0]);
    let counts = bytes_of(&[4.0, 0.0, 3.0]);
    let tensors = [dense("up.in_sum2", &[3, 2], &sums), dense("up.counts", &[3, 1], &counts)];
    write_gguf(&path, &gguf::Metadata::new(), &tensors).unwrap();
    let matrix = imatrix::open(&path).unwrap();
    assert_eq!((matrix.get("up").unwrap(), matrix.get("down")), (&[0.5, 2.0, 0.0, 0.0, 1.0, 2.0][..], None));

    let trailer = [&7_u32.to_le_bytes()[..], &12_u32.to_le_bytes(), br"C:\a\own.txt"].concat();
    let origin = imatrix::open(scratch(&[legacy_imatrix(), trailer].concat()).1).unwrap().origin().clone();
    assert_eq!(
        (origin.file.unwrap(), origin.dataset.unwrap(), origin.chunks),
        ("model.bin".into(), "own.txt".into(), Some(7))
    );

    for other in ["blocks.gguf", "encoder-errors.json"] {
        assert_refused(imatrix::open(data(other)), &[other, "no importance matrix"]);
    }
}

#[test]
fn recorded_activations_give_each_expert_its_own_means_and_survive_a_file() {
    let mut matrix = imatrix::Imatrix::new();
    let shape = [3, 5, 2];
    matrix.record("up", &shape, [(0, &[1.0, -2.0][..]), (2, &[3.0, 0.0])]).unwrap();
    matrix.record("up", &shape, [(0, &[3.0, 4.0][..])]).unwrap();
    assert_refused(matrix.record("up", &shape, [(0, &[9.0, 9.0][..]), (3, &[0.0, 0.0])]), &["up", "no expert 3"]);
    assert_refused(matrix.record("up", &shape, [(0, &[9.0][..])]), &["activations in a row"]);
    assert_refused(matrix.record("up", &[5, 6], []), &["another shape"]);

    let (_folder, path) = scratch(&[]);
    matrix.save(&path, &imatrix::Sample::new("text", 1, 3)).unwrap();
    for matrix in [matrix, imatrix::open(&path).unwrap()] {
        assert_eq!((matrix.get("up").unwrap(), matrix.unreached()), (&[5.0, 10.0, 0.0, 0.0, 9.0, 0.0][..], 1));
    }
}

proptest! {
    #![proptest_config(seeded(600))]

    #[test]
    fn a_damaged_file_is_refused_or_stays_within_its_bytes(
        kind in 0..3_usize,
        damage in prop::collection::vec((any::<prop::sample::Index>(), prop_oneof![any::<u8>(), b'0'..=b'9']), 1..4),
    ) {
        let mut bytes = [fs::read(data("blocks.gguf")).unwrap(), sample(), legacy_imatrix()][kind].clone();
        let header = bytes.len().min(1200);
        damage.into_iter().for_each(|(at, byte)| bytes[at.index(header)] = byte);
        let (_folder, path) = scratch(&bytes);
        let values = match kind {
            0 => gguf::open(&path).map(|file| file.tensors().map(|tensor| tensor.to_f32().len()).sum()),
            1 => safetensors::open(&path).map(|file| file.tensors().map(|tensor| tensor.to_f32().len()).sum()),
            _ => imatrix::open(&path).map(|matrix| matrix.get("up").map_or(0, <[f32]>::len)),
        };
        match values {
            Ok(values) => prop_assert!(values < 8 * bytes.len()),
            Err(error) => prop_assert!(error.to_string().contains("model.bin")),
        }
    }
}
