use lowbit_formats::mxfp4::Array::{Plain, Shuffled};
use lowbit_formats::mxfp4::{export, import, read_gpt_oss};
use lowbit_formats::safetensors::RawInfo;

use crate::{assert_refused, noise, raw_file};

fn plain(count: usize) -> (Vec<u8>, Vec<u8>) {
    (noise(count / 2), noise(count / 32).iter().map(|byte| 100 + byte % 50).collect())
}

fn values(codes: &[u8], scales: &[u8]) -> Vec<f32> {
    let value = |at: usize| {
        let code = codes[at / 2] >> (at % 2 * 4);
        let magnitude = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][usize::from(code & 7)];
        (if code & 8 == 0 { magnitude } else { -magnitude }) * 2f32.powi(i32::from(scales[at / 32]) - 127)
    };
    (0..2 * codes.len()).map(value).collect()
}

/// The bytes of an array of this shape with its dimensions in another order, which is how AITER defines its layouts.
fn permuted(bytes: &[u8], shape: &[usize], order: &[usize]) -> Vec<u8> {
    let byte = |mut at: usize| {
        let mut from = 0;
        for &dim in order.iter().rev() {
            from += at % shape[dim] * shape[dim + 1..].iter().product::<usize>();
            at /= shape[dim];
        }
        bytes[from]
    };
    (0..bytes.len()).map(byte).collect()
}

#[test]
fn plain_arrays_keep_their_values_and_come_back() {
    let (codes, scales) = plain(5 * 96);
    let weight = import("w", &[5, 96], Plain(&codes), Plain(&scales)).unwrap();
    assert_eq!(weight.data().to_f32(), values(&codes, &scales));
    assert_eq!(export(weight.data()).unwrap(), [codes, scales]);
    assert!(import("w", &[3, 0], Plain(&[]), Shuffled(&[])).unwrap().into_bytes().is_empty());
}

#[test]
fn shuffled_arrays_give_the_plain_weight_whatever_their_padding_holds() {
    let (n, k, (codes, scales)) = (48, 320, plain(48 * 320));
    let tiles = permuted(&codes, &[n / 16, 16, k / 64, 2, 16], &[0, 2, 3, 1, 4]);
    let mut padded = vec![255; 256 * 16];
    padded.chunks_mut(16).zip(scales.chunks(k / 32)).for_each(|(row, scales)| row[..k / 32].copy_from_slice(scales));
    let padded = permuted(&padded, &[256 / 32, 2, 16, 16 / 8, 2, 4], &[0, 3, 5, 2, 4, 1]);
    for (a, b) in [(Shuffled(&tiles), Shuffled(&padded)), (Plain(&codes), Shuffled(&padded[..64 * 16]))] {
        assert_eq!(import("w", &[n, k], a, b).unwrap().data().to_f32(), values(&codes, &scales));
    }
    assert_refused(import("w", &[n, k], Plain(&codes), Shuffled(&padded[..1023])), &["\"w\"", "at least 1024"]);
    assert_refused(import("w", &[24, 2 * k], Shuffled(&tiles), Plain(&scales)), &["16 by 64"]);
}

#[test]
fn arrays_that_do_not_fit_are_refused() {
    let (codes, scales) = plain(64);
    assert_refused(import("w", &[2, 32], Plain(&codes[1..]), Plain(&scales)), &["32 bytes of codes"]);
    assert_refused(import("w", &[2, 32], Plain(&codes), Plain(&scales[1..])), &["2 scales"]);
    assert_refused(import("w", &[4, 16], Plain(&codes), Plain(&scales)), &["16 values"]);
    assert_refused(import("w", &[2, 32], Plain(&codes), Plain(&[1, 255])), &["block 1", "NaN"]);
}

#[test]
fn the_experts_of_gpt_oss_are_read() {
    let (codes, scales) = plain(3 * 4 * 64);
    let tensor = |name: &str, shape: &[usize], bytes: &[u8]| (RawInfo::new(name, "U8", shape), bytes.to_vec());
    let file = raw_file(&[
        tensor("up_blocks", &[3, 4, 2, 16], &codes),
        tensor("up_scales", &[3, 4, 2], &scales),
        tensor("down_blocks", &[3, 4, 32], &codes),
        tensor("down_scales", &[3, 4, 2], &scales),
    ]);
    let experts = read_gpt_oss(&file, "up").unwrap();
    assert_eq!((experts.data().shape(), experts.data().to_f32()), (&[3, 4, 64][..], values(&codes, &scales)));
    assert_refused(read_gpt_oss(&file, "down"), &["down_blocks", "not u8 [3, 4, 2, 16]"]);
    assert_refused(read_gpt_oss(&file, "gate"), &["gate_scales"]);
}
