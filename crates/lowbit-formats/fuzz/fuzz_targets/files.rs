//! Gives the same bytes to every reader, and decodes whatever opens.

#![no_main]

use std::io::Write;

use lowbit_formats::{TensorData, gguf, imatrix, safetensors};

fn decode(tensor: TensorData) {
    let mut values = vec![0.0; tensor.shape().iter().product()];
    tensor.format().decode(tensor.bytes(), &mut values).expect("a tensor that opens decodes");
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    if let Ok(file) = gguf::open(&file) {
        file.tensors().for_each(decode);
    }
    if let Ok(file) = safetensors::open(&file) {
        file.tensors().for_each(decode);
    }
    drop(imatrix::open(&file));
});
