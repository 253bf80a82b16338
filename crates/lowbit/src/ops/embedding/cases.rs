use crate::testing::{Case, Placement, Trial, far, round_to};
use crate::{DType, Embedding, Experts, Format, Result, Tensor, TensorData, Weight};

pub(crate) fn cases() -> Vec<Case> {
    let mut cases = vec![
        Case::new("embedding/bad-id", bad_id),
        far("embedding", far_offsets),
        Case::new("embedding/refusals", refusals),
        Case::new("dequantize/experts", dequantize_experts),
    ];
    for &format in Format::ALL {
        cases.push(Case::new(format!("dequantize/{format}"), move |trial| dequantize(trial, format)));
        cases.push(Case::new(format!("embedding/{format}"), move |trial| lookup(trial, format, DType::F32)));
    }
    for dtype in [DType::F16, DType::Bf16] {
        cases.push(Case::new(format!("embedding/q4_k/{dtype}"), move |trial| lookup(trial, Format::Q4K, dtype)));
    }
    cases
}

/// A ragged weight of random bits, with its values.
fn weight(trial: &mut Trial, format: Format) -> Result<(Weight, Vec<f32>)> {
    let shape = [37, 345usize.next_multiple_of(format.block_len())];
    let blocks = trial.random.arbitrary(format, shape[0] * shape[1])?;
    let data = TensorData::new("table", format, &shape, &blocks)?;
    Ok((Weight::load(trial.stream, data)?, data.to_f32()))
}

fn dequantize(trial: &mut Trial, format: Format) -> Result<()> {
    let (weight, values) = weight(trial, format)?;
    for placement in Placement::ALL {
        trial.context(format!("{placement:?}"));
        let mut out = trial.output(DType::F32, &[weight.rows(), weight.columns()], placement)?;
        weight.dequantize(trial.stream, out.view_mut())?;
        let got = trial.read(&out)?;
        trial.identical(&got, &values);
    }
    Ok(())
}

fn dequantize_experts(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let format = Format::Q4_0;
    let shape @ [count, n, k] = [3, 21, 96];
    let gate = trial.random.arbitrary(format, count * n * k)?;
    let up = trial.random.arbitrary(format, count * n * k)?;
    let gate = TensorData::new("gate", format, &shape, &gate)?;
    let up = TensorData::new("up", format, &shape, &up)?;
    let last = |data: TensorData| data.to_f32().split_off((count - 1) * n * k);
    for (experts, shape, want) in [
        (Experts::load(stream, gate)?, &[n, k][..], last(gate)),
        (Experts::load_gated(stream, gate, up)?, &[2, n, k], [last(gate), last(up)].concat()),
    ] {
        let mut out = trial.output(DType::F32, shape, Placement::Plain)?;
        experts.dequantize(stream, count - 1, out.view_mut())?;
        let got = trial.read(&out)?;
        trial.identical(&got, &want);
        trial.refused(experts.dequantize(stream, count, out.view_mut()), "no expert 3 among 3");
    }
    Ok(())
}

fn lookup(trial: &mut Trial, format: Format, dtype: DType) -> Result<()> {
    let (weight, values) = weight(trial, format)?;
    let k = weight.columns();
    for count in [0, 1, 50] {
        trial.context(format!("{count} ids"));
        let pairs: Vec<u32> = (0..2 * count).map(|_| trial.random.below(weight.rows()) as u32).collect();
        let ids = Tensor::from_slice(trial.stream, &pairs, [count, 2])?;
        let mut out = trial.output(dtype, &[count, k], Placement::Odd)?;
        Embedding::new(&weight).run(trial.stream, ids.view().select(1, 1)?, out.view_mut())?;
        let rows = pairs.chunks(2).flat_map(|pair| &values[pair[1] as usize * k..][..k]);
        let got = trial.read(&out)?;
        trial.identical(&got, &rows.map(|&value| round_to(dtype, value)).collect::<Vec<_>>());
    }
    Ok(())
}

fn bad_id(trial: &mut Trial) -> Result<()> {
    let (weight, values) = weight(trial, Format::Q8_0)?;
    let k = weight.columns();
    let ids = Tensor::from_slice(trial.stream, &[weight.rows() as u32, 0, u32::MAX], [3])?;
    let mut out = trial.in_place(DType::F32, &[3, k], Placement::Plain, &vec![7.0; 3 * k])?;
    Embedding::new(&weight).run(trial.stream, &ids, out.view_mut())?;
    trial.refused(trial.stream.synchronize(), "out of range");
    let got = trial.read(&out)?;
    trial.identical(&got, &[&vec![7.0; k], &values[..k], &vec![7.0; k]].concat());

    let empty = Weight::quantize(trial.stream, &[], [0, k], Format::Q8_0)?;
    Embedding::new(&empty).run(trial.stream, &ids, out.view_mut())?;
    trial.refused(trial.stream.synchronize(), "out of range");
    Ok(())
}

fn refusals(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let (weight, _) = weight(trial, Format::Q8_0)?;
    let ids = Tensor::zeros(stream, DType::U32, [2])?;
    let floats = Tensor::zeros(stream, DType::F32, [2])?;
    let mut out = Tensor::zeros(stream, DType::F32, [3, weight.columns()])?;
    trial.refused(Embedding::new(&weight).run(stream, &ids, &mut out), "but ids is [2]");
    trial.refused(Embedding::new(&weight).run(stream, &floats, &mut out), "not u32");
    trial.refused(weight.dequantize(stream, &mut out), "but the weight is");
    Ok(())
}

fn far_offsets(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let values = trial.random.gaussian(2 * 64, DType::F32);
    let weight = Weight::quantize(stream, &values, [2, 64], Format::Q8_0)?;
    trial.far_as_alone([1, 64], &|_, out| {
        let count = out.shape()[0];
        Embedding::new(&weight).run(stream, &Tensor::from_slice(stream, &vec![1u32; count], [count])?, out)
    })
}
