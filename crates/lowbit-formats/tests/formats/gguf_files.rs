use std::fs;
use std::path::{Path, PathBuf};

use lowbit_formats::gguf::{self, Metadata, Value, Writer};
use lowbit_formats::{Error, Format, Result, TensorData, TensorInfo};
use proptest::prelude::*;
use tempfile::{TempDir, tempdir};

use crate::{assert_refused, bytes_of, data, dense, seeded};

pub fn write(path: &Path, metadata: &Metadata, tensors: &[TensorData]) -> Result<()> {
    let mut writer = Writer::create(path, metadata, tensors.iter().copied().map(TensorInfo::from))?;
    tensors.iter().try_for_each(|&tensor| writer.write(tensor))?;
    writer.finish()
}

pub fn scratch(bytes: &[u8]) -> (TempDir, PathBuf) {
    let folder = tempdir().unwrap();
    let path = folder.path().join("model.bin");
    fs::write(&path, bytes).unwrap();
    (folder, path)
}

fn open_bytes(bytes: &[u8]) -> Result<gguf::File> {
    gguf::open(scratch(bytes).1)
}

/// Two keys and two tensors, with no padding at the end.
fn sample() -> Vec<u8> {
    let mut metadata = Metadata::new();
    metadata.insert("general.alignment", 4_u32);
    metadata.insert("general.wordlists", vec!["a".to_owned(), "é".to_owned()]);
    let (_folder, path) = scratch(&[]);
    let blocks = TensorData::new("one", Format::Q4_0, &[2, 32], &[1; 36]).unwrap();
    write(&path, &metadata, &[blocks, dense("two", &[2], &[0; 8])]).unwrap();
    fs::read(path).unwrap()
}

/// The sample, with `bytes` written over it this far from the start of `landmark`.
fn patched(landmark: &str, distance: usize, bytes: &[u8]) -> Result<gguf::File> {
    let mut file = sample();
    let at = file.windows(landmark.len()).position(|window| window == landmark.as_bytes()).unwrap();
    file[at + distance..][..bytes.len()].copy_from_slice(bytes);
    open_bytes(&file)
}

#[test]
fn a_file_of_ggml_is_written_back_byte_for_byte() {
    let file = gguf::open(data("blocks.gguf")).unwrap();
    let (_folder, copy) = scratch(&[]);
    write(&copy, file.metadata(), &Vec::from_iter(file.tensors())).unwrap();
    assert!(fs::read(copy).unwrap() == fs::read(data("blocks.gguf")).unwrap());
}

#[test]
fn each_fault_is_named() {
    let huge = &u64::MAX.to_le_bytes()[..];
    let faults: [(&str, usize, &[u8], &str); 20] = [
        ("GGUF", 0, b"GGML", "not a GGUF file"),
        ("GGUF", 0, b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        ("GGUF", 4, &[1], "version 1"),
        ("GGUF", 4, &[0, 0, 0, 3], "big-endian"),
        ("GGUF", 8, &[1, 0, 16], "1048577 tensors are over the limit"),
        ("GGUF", 16, &[1, 0, 1], "65537 metadata keys are over the limit"),
        ("GGUF", 24, huge, "needed for a string"),
        ("alignment", 0, &[0xFF], "not UTF-8"),
        ("alignment", 9, &[13], "metadata type 13"),
        ("alignment", 13, &[0], "power of two"),
        ("alignment", 13, &[12], "power of two"),
        ("wordlists", 0, b"alignment", "occurs twice"),
        ("wordlists", 13, &[9], "array of arrays"),
        ("wordlists", 17, huge, "needed for an array"),
        ("one", 3, &[5], "rank 5"),
        ("one", 7, &[33], "33 values"),
        ("one", 15, huge, "overflows"),
        ("two", 0, b"one", "occurs twice"),
        ("two", 19, &[32], "overlaps"),
        ("two", 19, &[37], "not aligned"),
    ];
    for (landmark, distance, bytes, cause) in faults {
        assert_refused(patched(landmark, distance, bytes), &["model.bin", cause]);
    }
    assert_refused(patched("two", 19, &(u64::MAX - 3).to_le_bytes()), &["\"two\"", "cut short"]);
    assert_refused(gguf::open(data("absent.gguf")), &["absent.gguf"]);
    assert_refused(gguf::open(data("")), &["not a regular file"]);
}

#[test]
fn a_header_over_the_limit_is_refused_before_it_is_read() {
    let (_folder, path) = scratch(&[&sample()[..24], &(1_u64 << 28).to_le_bytes()].concat());
    fs::File::options().write(true).open(&path).unwrap().set_len(1 << 29).unwrap();
    assert_refused(gguf::open(path), &["bytes of header are over the limit"]);
}

#[test]
fn a_file_cut_anywhere_says_so() {
    let file = sample();
    for len in 0..file.len() {
        assert!(matches!(open_bytes(&file[..len]).unwrap_err().root(), Error::Truncated { .. }), "{len}");
    }
}

#[test]
fn version_2_and_integer_tensors_open() {
    assert_eq!(patched("GGUF", 4, &[2]).unwrap().tensors().count(), 2);
    let file = patched("two", 15, &[26]).unwrap();
    assert_eq!((file.tensors().count(), Vec::from_iter(file.other_tensors())), (1, vec![("two", "i32")]));
    assert_refused(file.tensor("two"), &["\"two\"", "i32"]);
    assert_refused(file.tensor("three"), &["no tensor \"three\""]);
}

#[test]
fn a_tensor_of_an_unknown_type_leaves_the_others_readable() {
    let file = patched("one", 23, &[43]).unwrap();
    assert_refused(file.tensor("one"), &["\"one\"", "type id 43"]);
    assert_eq!(file.tensor("two").unwrap().bytes(), open_bytes(&sample()).unwrap().tensor("two").unwrap().bytes());
}

#[test]
fn getters_convert_widths_and_name_the_key() {
    let mut metadata = Metadata::new();
    metadata.insert("count", 300_u32);
    metadata.insert("epsilon", 0.5_f64);
    metadata.insert("types", vec![1, 3]);
    assert_eq!(metadata.get::<usize>("count").unwrap(), 300);
    assert_eq!(metadata.get::<f32>("epsilon").unwrap(), 0.5);
    assert_eq!(metadata.get::<&[i32]>("types").unwrap(), [1, 3]);
    assert_eq!(metadata.value("types").unwrap().to_json().to_string(), "[1,3]");
    assert_eq!(metadata.optional::<bool>("absent").unwrap(), None);
    assert_refused(metadata.get::<u8>("count"), &["\"count\"", "300"]);
    assert_refused(metadata.optional::<&str>("types"), &["\"types\"", "[i32; 2]", "a string"]);
    assert_refused(metadata.get::<u32>("absent"), &["\"absent\""]);
}

#[test]
fn any_part_of_a_split_file_opens_the_whole() {
    let folder = tempdir().unwrap();
    let part = |number: u16| folder.path().join(format!("m-{:05}-of-00003.GGUF", number + 1));
    let write_part = |number: u16, total: i32, tensors: &[TensorData]| {
        let mut metadata = Metadata::new();
        metadata.insert("split.no", number);
        metadata.insert("part", number);
        metadata.insert("split.count", 3_u16);
        metadata.insert("split.tensors.count", total);
        write(&part(number), &metadata, tensors).unwrap();
    };
    let bytes = bytes_of(&[1.0, 2.0]);
    write_part(0, 2, &[]);
    write_part(1, 2, &[dense("a", &[1], &bytes[..4])]);
    assert_refused(gguf::open(part(0)), &["m-00003-of-00003.GGUF"]);
    write_part(2, 9, &[]);
    assert_refused(gguf::open(part(0)), &["not part 3 of the same model"]);
    write_part(2, 2, &[]);
    assert_refused(gguf::open(part(0)), &["hold 1 tensors, but declare 2"]);

    write_part(2, 2, &[dense("b", &[1], &bytes[4..])]);
    for number in 0..3 {
        let file = gguf::open(part(number)).unwrap();
        assert_eq!(Vec::from_iter(file.tensors().flat_map(|tensor| tensor.to_f32())), [1.0, 2.0]);
        assert_eq!(Vec::from_iter(file.metadata().iter()), [("part", &Value::U16(0))]);
    }
    assert_refused(open_bytes(&fs::read(part(1)).unwrap()), &["must end in -00002-of-00003.gguf"]);
}

#[test]
fn parts_keep_to_their_size_and_open_as_the_whole() {
    let bytes = bytes_of(&Vec::from_iter((0..300_u16).map(f32::from)));
    let tensors =
        [("a", 200), ("b", 7), ("c", 300), ("d", 1)].map(|(name, len)| dense(name, &[len], &bytes[..4 * len]));
    let infos = tensors.map(Into::into);
    let mut metadata = Metadata::new();
    metadata.insert("general.alignment", 64_u32);
    metadata.insert("text", "x".repeat(700));

    let mut counts = Vec::new();
    for max_bytes in (1408..3400).step_by(61) {
        let folder = tempdir().unwrap();
        let parts = gguf::Part::split(folder.path().join("m.v2.gguf"), &metadata, &infos, max_bytes).unwrap();
        let mut writer = gguf::Writer::create_parts(parts.clone()).unwrap();
        tensors.iter().for_each(|&tensor| writer.write(tensor).unwrap());
        assert!(!parts[0].path().exists());
        writer.finish().unwrap();
        for part in &parts {
            assert!(part.bytes() <= max_bytes && fs::metadata(part.path()).unwrap().len() == part.bytes());
        }
        let name =
            if parts.len() == 1 { "m.v2.gguf".into() } else { format!("m.v2-00001-of-0000{}.gguf", parts.len()) };
        let file = gguf::open(folder.path().join(name)).unwrap();
        assert_eq!(file.metadata(), &metadata);
        assert!(file.tensors().map(|tensor| tensor.bytes()).eq(tensors.iter().map(TensorData::bytes)));
        counts.push(parts.len());
    }
    counts.dedup();
    assert_eq!(counts, [4, 3, 2, 1]);
    assert_refused(gguf::Part::split("m.gguf", &metadata, &infos, 1407), &["\"c\" takes 1200 bytes"]);
    assert_refused(gguf::Part::split("m.gguf", &metadata, &infos, 700), &["the metadata takes"]);
}

#[test]
fn a_write_that_fails_or_stops_leaves_the_old_file() {
    let (folder, path) = scratch(b"old");
    let [a, b] = ["a", "b"].map(|name| dense(name, &[1], &[0; 4]));
    let half_written = || {
        let mut writer = Writer::create(&path, &Metadata::new(), [a.into(), b.into()]).unwrap();
        writer.write(a).unwrap();
        writer
    };
    drop(half_written());
    assert_refused(half_written().write(a), &["next tensor declared"]);
    assert_refused(half_written().finish(), &["\"b\" was declared but not written"]);
    assert_refused(write(&path, &Metadata::new(), &[a, a]), &["occurs twice"]);
    assert_refused(write(&path, &Metadata::new(), &[dense(&"n".repeat(64), &[0], &[])]), &["64 bytes of name"]);
    assert_refused(write(&path, &Metadata::new(), &[dense("t", &[0; 5], &[])]), &["rank 5"]);
    assert_refused(write(folder.path(), &Metadata::new(), &[a]), &["not a regular file"]);
    assert_eq!((fs::read(&path).unwrap(), fs::read_dir(&folder).unwrap().count()), (b"old".into(), 1));
}

fn any_value() -> impl Strategy<Value = Value> {
    macro_rules! one_or_many {
        ($($strategy:expr),*) => {
            prop_oneof![$($strategy.prop_map(Value::from), prop::collection::vec($strategy, 0..4).prop_map(Value::from)),*]
        };
    }
    prop_oneof![
        one_or_many![any::<u8>(), any::<u16>(), any::<u32>(), any::<u64>()],
        one_or_many![any::<i8>(), any::<i16>(), any::<i32>(), any::<i64>()],
        one_or_many![any::<f32>(), any::<f64>(), any::<bool>(), any::<String>()],
    ]
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn what_is_written_is_read(
        keys in prop::collection::vec((any::<String>(), any_value()), 0..8),
        alignment in 0..13,
        tensors in prop::collection::btree_map("[a-z.]{1,63}", (prop::sample::select(Vec::from_iter(Format::ALL.iter().copied().filter(|format| format.ggml_id().is_some()))), 0..3_usize), 0..4),
    ) {
        let mut metadata = Metadata::new();
        keys.into_iter().for_each(|(key, value)| metadata.insert(key, value));
        metadata.insert("general.alignment", 1_u32 << alignment);
        let bytes: Vec<u8> = (0..=250).cycle().take(1000).collect();
        let tensors = Vec::from_iter(tensors.iter().enumerate().map(|(i, (name, &(format, rows)))| {
            TensorData::new(name, format, &[rows, format.block_len()], &bytes[i..][..rows * format.block_bytes()]).unwrap()
        }));
        let (_folder, path) = scratch(&[]);
        write(&path, &metadata, &tensors).unwrap();

        let file = gguf::open(path).unwrap();
        let contents = |tensor: TensorData| (TensorInfo::from(tensor), tensor.bytes().to_vec());
        prop_assert!(file.metadata().iter().eq(metadata.iter()));
        prop_assert!(file.tensors().map(contents).eq(tensors.into_iter().map(contents)));
    }
}
