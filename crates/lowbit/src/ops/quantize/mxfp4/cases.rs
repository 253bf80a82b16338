use crate::testing::{Case, Placement, Trial, far, round_to};
use crate::{DType, Result, ScaleRule, Tensor, copy, mxfp4_encode, mxfp4_encode_shuffled};

pub(crate) const E2M1: [f64; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

pub(crate) fn cases() -> Vec<Case> {
    let by_rule = |rule| Case::new(format!("mxfp4-encode/{rule}"), move |trial| bytes(trial, rule));
    let others = [
        Case::new("mxfp4-encode/edges", edges),
        Case::new("mxfp4-encode/shuffled", shuffled),
        far("mxfp4-encode", far_offsets),
        Case::new("mxfp4-encode/refusals", refusals),
    ];
    [ScaleRule::Rounded, ScaleRule::Floor].map(by_rule).into_iter().chain(others).collect()
}

/// The place of the level that is nearest to a magnitude. A tie goes to the even place.
pub(crate) fn nearest_place(levels: &[f64], magnitude: f64) -> usize {
    let above = levels.partition_point(|&level| level < magnitude).clamp(1, levels.len() - 1);
    let middle = (levels[above - 1] + levels[above]) / 2.0;
    if magnitude < middle || magnitude == middle && above % 2 == 1 { above - 1 } else { above }
}

/// A block's scale byte and codes.
pub(crate) fn reference(block: &[f32], rule: ScaleRule) -> (u32, Vec<u32>) {
    if block.iter().any(|value| !value.is_finite()) {
        return (255, vec![0; block.len()]);
    }
    let peak = block.iter().fold(0f32, |peak, value| peak.max(value.abs()));
    let scale = |byte| 2f64.powi(byte - 127);
    let limit = if rule == ScaleRule::Rounded { 7.0 } else { 8.0 };
    let byte = (0..).find(|&byte| f64::from(peak) / scale(byte) < limit).expect("the peak is finite");
    let code = |&x: &f32| nearest_place(&E2M1, f64::from(x.abs()) / scale(byte)) as u32 + 8 * (x.to_bits() >> 31);
    (byte as u32, block.iter().map(code).collect())
}

/// The scales and the codes of a matrix. Outputs that are not plain lie transposed.
fn encode(trial: &mut Trial, x: &[f32], k: usize, kind: (DType, Placement), rule: ScaleRule) -> Result<[Vec<u32>; 2]> {
    let stream = trial.stream;
    let m = x.len() / k;
    let (dtype, placement) = kind;
    trial.context(format!("{m} by {k}, {kind:?}, {rule}"));
    let x = trial.input(dtype, &[m, k], placement, x)?;
    let order = usize::from(placement != Placement::Plain);
    let output = |len| Tensor::from_slice(stream, &vec![0xABu8; m * len], if order == 0 { [m, len] } else { [len, m] });
    let (mut codes, mut scales) = (output(k / 2)?, output(k / 32)?);
    mxfp4_encode(
        stream,
        x.view(),
        rule,
        codes.view_mut().transpose(0, order)?,
        scales.view_mut().transpose(0, order)?,
    )?;
    let [codes, scales] = [codes, scales].map(|out| out.view().transpose(0, order)?.to_vec::<u8>(stream));
    Ok([scales?.into_iter().map(u32::from).collect(), nibbles(&codes?)])
}

/// Blocks of every size that the type has. Those in bf16 often land on ties.
fn bytes(trial: &mut Trial, rule: ScaleRule) -> Result<()> {
    for (dtype, placement) in DType::FLOATS.into_iter().flat_map(|dtype| Placement::ALL.map(|at| (dtype, at))) {
        let m = 1 + trial.random.below(40);
        let k = 32 * (1 + trial.random.below(9));
        let mut x = trial.random.gaussian(m * k, dtype);
        let reach = if dtype == DType::F16 { 20 } else { 135 };
        for block in x.chunks_mut(32) {
            let factor = 2f64.powi(trial.random.below(2 * reach) as i32 - reach as i32);
            block.iter_mut().for_each(|x| *x = round_to(dtype, (f64::from(*x) * factor) as f32));
        }
        let (scales, codes): (Vec<_>, Vec<_>) = x.chunks(32).map(|block| reference(block, rule)).unzip();
        let got = encode(trial, &x, k, (dtype, placement), rule)?;
        trial.equal(&got[0], &scales);
        trial.equal(&got[1], &codes.concat());
    }
    Ok(())
}

/// AITER defines the order so: pad the plain scales, see them as `[rows / 32, 2, 16, blocks / 8, 2, 4]`, and permute those
/// dimensions to `(0, 3, 5, 2, 4, 1)`.
fn shuffle(plain: &[u32], blocks: usize, padded: [usize; 2]) -> Vec<u32> {
    let sizes = [padded[0] / 32, 2, 16, padded[1] / 8, 2, 4];
    let mut places = vec![0];
    for dim in [0, 3, 5, 2, 4, 1] {
        let stride: usize = sizes[dim + 1..].iter().product();
        places = places.iter().flat_map(|place| (0..sizes[dim]).map(move |i| place + i * stride)).collect();
    }
    let scale = |(row, block)| plain.get(row * blocks + block).filter(|_| block < blocks).copied().unwrap_or(127);
    places.into_iter().map(|place| scale((place / padded[1], place % padded[1]))).collect()
}

fn shuffled(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let random = [1 + trial.random.below(100), 1 + trial.random.below(20), 128];
    for [m, blocks, rows] in [[1, 1, 32], [32, 8, 32], [33, 17, 256], [0, 3, 32], random] {
        trial.context(format!("{m} rows of {blocks} blocks, in {rows}"));
        let mut values = trial.random.gaussian(m * blocks * 32, DType::Bf16);
        for block in values.chunks_mut(32) {
            let factor = 2f32.powi(trial.random.below(200) as i32 - 100);
            block.iter_mut().for_each(|x| *x *= factor);
        }
        let x = trial.input(DType::Bf16, &[m, blocks * 32], Placement::Padded, &values)?;
        let padded = [rows, blocks.next_multiple_of(8)];
        let output = |shape: [usize; 2]| Tensor::from_slice(stream, &vec![0xABu8; shape[0] * shape[1]], shape);
        let (mut codes, mut scales) = (output([m, blocks * 16])?, output(padded)?);
        mxfp4_encode_shuffled(stream, x.view(), ScaleRule::Rounded, &mut codes, &mut scales)?;

        let (plain, want): (Vec<_>, Vec<_>) =
            values.chunks(32).map(|block| reference(block, ScaleRule::Rounded)).unzip();
        let scales = Vec::from_iter(scales.view().to_vec::<u8>(stream)?.into_iter().map(u32::from));
        trial.equal(&scales, &shuffle(&plain, blocks, padded));
        trial.equal(&nibbles(&codes.view().to_vec(stream)?), &want.concat());
    }
    Ok(())
}

fn nibbles(bytes: &[u8]) -> Vec<u32> {
    bytes.iter().flat_map(|byte| [byte & 15, byte >> 4]).map(u32::from).collect()
}

fn edges(trial: &mut Trial) -> Result<()> {
    let ties = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, -0.1];
    // The start of a block, and under each rule its scale and its first code.
    let blocks: [(&[f32], [[u32; 2]; 2]); 8] = [
        (&ties, [[127, 0]; 2]),
        (&[0.0], [[0, 0]; 2]),
        (&[7.0], [[128, 6], [127, 7]]),
        (&[7f32.next_down()], [[127, 7]; 2]),
        (&[f32::MIN_POSITIVE], [[0, 4]; 2]),
        (&[f32::MIN], [[253, 14], [252, 15]]),
        (&[-1.0, f32::NAN], [[255, 0]; 2]),
        (&[-1.0, f32::INFINITY], [[255, 0]; 2]),
    ];
    let x = Vec::from_iter(blocks.iter().flat_map(|(start, _)| start.iter().copied().chain([0.0; 32]).take(32)));
    for (index, rule) in [ScaleRule::Rounded, ScaleRule::Floor].into_iter().enumerate() {
        let [scales, codes] = encode(trial, &x, 64, (DType::F32, Placement::Plain), rule)?;
        trial.equal(&scales, &blocks.map(|(_, want)| want[index][0]));
        trial.equal(&Vec::from_iter(codes.iter().copied().step_by(32)), &blocks.map(|(_, want)| want[index][1]));
        trial.equal(&codes[..8], &[0, 2, 2, 4, 4, 6, 6, 8]);
    }
    Ok(())
}

fn refusals(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let call = |x: &[usize], (dtype, codes): (DType, &[usize]), scales: &[usize]| {
        let mut codes = Tensor::zeros(stream, dtype, codes)?;
        let mut scales = Tensor::zeros(stream, DType::U8, scales)?;
        mxfp4_encode(stream, &Tensor::zeros(stream, DType::F16, x)?, ScaleRule::Floor, &mut codes, &mut scales)
    };
    call(&[0, 64], (DType::U8, &[0, 32]), &[0, 2])?;
    trial.refused(call(&[2, 48], (DType::U8, &[2, 24]), &[2, 1]), "whole blocks");
    trial.refused(call(&[2, 64], (DType::U8, &[2, 64]), &[2, 2]), "codes is [2, 64]");
    trial.refused(call(&[2, 64], (DType::U8, &[2, 32]), &[4]), "scales is [4]");
    trial.refused(call(&[2, 64], (DType::F16, &[2, 32]), &[2, 2]), "codes is f16");
    trial.refused(call(&[], (DType::U8, &[]), &[]), "mxfp4_encode");
    let shuffled = |shape: [usize; 2], order| {
        let x = Tensor::zeros(stream, DType::F16, [33, 64])?;
        let (mut codes, mut scales) =
            (Tensor::zeros(stream, DType::U8, [33, 32])?, Tensor::zeros(stream, DType::U8, shape)?);
        mxfp4_encode_shuffled(stream, &x, ScaleRule::Floor, &mut codes, scales.view_mut().transpose(0, order)?)
    };
    for shape in [[32, 8], [33, 8], [64, 2], [64, 16]] {
        trial.refused(shuffled(shape, 0), "not [a multiple of 32 from 33 on, 8]");
    }
    trial.refused(shuffled([8, 64], 1), "not contiguous");
    trial.refused("ceiling".parse::<ScaleRule>(), "rounded or floor");
    Ok(())
}

fn far_offsets(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    trial.far_as_alone([64, 32], &|x, out| {
        let bytes = |len| Tensor::zeros(stream, DType::U8, [x.shape()[0], len]);
        let mut codes = bytes(32)?;
        mxfp4_encode(stream, x, ScaleRule::Rounded, &mut codes, &mut bytes(2)?)?;
        copy(stream, &codes, out)
    })
}
