use crate::testing::{Case, Trial};
use crate::{Error, Experts, Format, Result, TensorData, Weight};

pub(crate) fn cases() -> Vec<Case> {
    let case = |&format| Case::new(format!("weight/{format}"), move |trial| parts_keep_their_blocks(trial, format));
    Format::ALL
        .iter()
        .map(case)
        .chain([Case::new("weight/scales", scales), Case::new("weight/refusals", refusals)])
        .collect()
}

fn parts_keep_their_blocks(trial: &mut Trial, format: Format) -> Result<()> {
    let block = format.block_len();
    let n = 37;
    let k = 601usize.next_multiple_of(block);
    let blocks = trial.random.arbitrary(format, n * k)?;
    let data = TensorData::new("whole", format, &[n, k], &blocks)?;
    for (rows, columns) in [(0..n, 0..k), (3..36, block..k), (17..18, block..2 * block), (5..5, 0..k), (0..n, k..k)] {
        let part = Weight::load_part(trial.stream, data, rows.clone(), columns.clone())?;
        let [row_bytes, start, end] = [k, columns.start, columns.end].map(|len| len / block * format.block_bytes());
        let want = Vec::from_iter(rows.clone().flat_map(|row| &blocks[row * row_bytes..][start..end]).copied());
        let is_same = (part.rows(), part.columns(), part.to_blocks(trial.stream)?) == (rows.len(), columns.len(), want);
        trial.ensure(is_same, || format!("the part [{rows:?}, {columns:?}] came back changed"));
    }
    let row_bytes = format.row_bytes(k)?;
    let in_strips = Weight::load_strips(trial.stream, "whole", format, [n, k], |rows| {
        Ok::<_, Error>(blocks[rows.start * row_bytes..rows.end * row_bytes].into())
    })?;
    trial.ensure(in_strips.to_blocks(trial.stream)? == blocks, || "the strips came back changed".into());
    Ok(())
}

/// Every way of loading keeps the scales that lie beside blocks of nvfp4.
fn scales(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let blocks = trial.random.arbitrary(Format::Nvfp4, 2 * 8 * 64)?;
    let factors = [1e-4_f32, 3.0];
    let scales =
        |count: usize| TensorData::new("scale", Format::F32, &[count], bytemuck::cast_slice(&factors[..count]));
    let plain = TensorData::new("plain", Format::Nvfp4, &[16, 64], &blocks)?;
    let matrix = plain.with_scales(scales(1)?)?;
    let stack = TensorData::new("stack", Format::Nvfp4, &[2, 8, 64], &blocks)?.with_scales(scales(2)?)?;
    let loaded = [
        (Weight::load(stream, matrix)?.to_blocks(stream)?, matrix.to_f32()),
        (Weight::load_gated(stream, matrix, matrix)?.to_blocks(stream)?, matrix.to_f32().repeat(2)),
        (Experts::load(stream, stack)?.to_blocks(stream)?, stack.to_f32()),
        (Experts::load_gated(stream, stack, stack)?.to_blocks(stream)?, stack.to_f32().repeat(2)),
    ];
    for (blocks, want) in loaded {
        let got = TensorData::new("loaded", Format::Nvfp4Scaled, &[want.len()], &blocks)?.to_f32();
        trial.identical(&got, &want);
    }
    trial.refused(Weight::load_gated(stream, matrix, plain), "has scales");
    Ok(())
}

fn refusals(trial: &mut Trial) -> Result<()> {
    let data = TensorData::new("whole", Format::Q4_0, &[2, 64], &[0; 4 * 18])?;
    trial.refused(Weight::load_part(trial.stream, data, 0..3, 0..64), "has no part [0..3, 0..64]");
    trial.refused(Weight::load_part(trial.stream, data, 0..2, 16..48), "cut a block of 32");
    trial.refused(Weight::load_strips(trial.stream, "short", Format::Q4_0, [2, 64], |_| Ok(vec![0; 18])), "short");
    Ok(())
}
