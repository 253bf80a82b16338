//! Prints each format's error and single-threaded speed on one tensor of a safetensors model.
//!
//!     cargo run --release -p lowbit-formats --example errors -- MODEL TENSOR

use std::{env, error::Error, time::Instant};

use lowbit_formats::{Format, safetensors};

fn main() -> Result<(), Box<dyn Error>> {
    let [_, model, name] =
        <[String; 3]>::try_from(Vec::from_iter(env::args())).or(Err("usage: errors MODEL TENSOR"))?;
    let values = safetensors::open(model)?.tensor(&name)?.to_f32();
    let energy: f64 = values.iter().map(|&value| f64::from(value).powi(2)).sum();

    println!("format     bits  relative error  encode, M/s  decode, M/s");
    for &format in Format::ALL {
        let mut bytes = vec![0; format.row_bytes(values.len())?];
        let mut decoded = values.clone();
        let encode = millions_a_second(values.len(), || format.encode(&values, &mut bytes))?;
        let decode = millions_a_second(values.len(), || format.decode(&bytes, &mut decoded))?;
        let error: f64 = values.iter().zip(&decoded).map(|(a, b)| f64::from(a - b).powi(2)).sum();
        let bits = format.bits_per_value();
        let error = (error / energy).sqrt();
        println!("{format:8} {bits:6.3} {error:15.5} {encode:12.1} {decode:12.0}");
    }
    Ok(())
}

/// The best of three runs.
fn millions_a_second(
    count: usize,
    mut work: impl FnMut() -> lowbit_formats::Result<()>,
) -> lowbit_formats::Result<f64> {
    (0..3).try_fold(0.0, |best: f64, _| {
        let start = Instant::now();
        work()?;
        Ok(best.max(count as f64 / start.elapsed().as_secs_f64() / 1e6))
    })
}
