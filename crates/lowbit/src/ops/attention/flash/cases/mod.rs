mod after_write;
mod call;
mod serving;

pub(super) use call::{Call, Values};

use crate::cpu::simd::Isa;
use crate::stream::Queue;
use crate::testing::{Case, Far, Fenced, Needs, Placement, Trial, far};
use crate::{Attention, DType, Device, Result, Tensor};

/// Each of these is a kernel or two, so the cases that are simulated keep to them.
const KERNELS: [(DType, usize); 3] = [(DType::Bf16, 64), (DType::F16, 128), (DType::F32, 64)];

pub(crate) fn cases() -> Vec<Case> {
    let mut cases = vec![
        Case::new("attention/head-sizes", head_sizes),
        Case::new("attention/wide-heads", wide_heads),
        Case::new("attention/views", views),
        Case::new("attention/empty", empty),
        Case::new("attention/refusals", refusals),
        Case::new("attention/edge/hidden-rows", hidden_rows),
        Case::new("attention/edge/huge-scores", huge_scores),
        Case::new("attention/edge/drifting-scores", drifting_scores).needs(Needs::Hardware),
        Case::new("attention/edge/length-from-the-last-op", length_from_the_last_op)
            .needs(Needs::Hardware)
            .needs(Needs::Gpu),
        Case::new("attention/edge/pages-from-the-last-op", pages_from_the_last_op)
            .needs(Needs::Hardware)
            .needs(Needs::Gpu),
        Case::new("attention/edge/faint-keys", faint_keys),
        Case::new("attention/edge/nan-stays-in-its-rows", nan_stays_in_its_rows),
        Case::new("attention/edge/bad-length", bad_length),
        Case::new("attention/edge/position-under-a-graph", position_under_a_graph).needs(Needs::Gpu),
        Case::new("attention/edge/many-sequences", many_sequences).needs(Needs::Hardware),
        Case::new("attention/edge/long-context", long_context).needs(Needs::Hardware).needs(Needs::Gpu),
        far("attention", far_offsets),
    ];
    for (dtype, d) in KERNELS {
        cases.push(Case::new(format!("attention/prefill/{dtype}"), move |trial| prefill(trial, dtype, d)));
        cases.push(Case::new(format!("attention/decode/{dtype}"), move |trial| decode(trial, dtype, d)));
        cases.push(Case::new(format!("attention/large/{dtype}"), move |t| large(t, dtype)).needs(Needs::Hardware));
    }
    for isa in Isa::NAMES {
        let mut add = |what: &str, body: fn(&mut Trial) -> Result<()>| {
            cases.push(Case::new(format!("attention/{isa}/{what}"), body).needs(Needs::Instructions(isa)));
        };
        add("head-sizes", head_sizes);
        add("hidden-rows", hidden_rows);
        add("prefill", |trial| prefill(trial, DType::F32, 64));
        add("decode", |trial| decode(trial, DType::F32, 96));
        add("threads", threads);
    }
    cases.extend(serving::cases());
    cases.extend(after_write::cases());
    cases
}

fn prefill(trial: &mut Trial, dtype: DType, d: usize) -> Result<()> {
    Call::new(dtype, [1, 1], [131, 131], d).check(trial, &[131])?;
    Call::new(dtype, [6, 2], [23, 100], d).check(trial, &[23, 97])?;
    Call { causal: false, scale: Some(-0.2), ..Call::new(dtype, [2, 2], [17, 70], d) }.check(trial, &[65])?;
    Call::new(dtype, [4, 1], [40, 700], d).check(trial, &[700, 384, 129, 40, 257])?;
    // So few rows that the keys are split.
    Call::new(dtype, [2, 1], [40, 1100], d).check(trial, &[520]).map(drop)
}

/// The short lengths leave parts of a split cache empty.
fn decode(trial: &mut Trial, dtype: DType, d: usize) -> Result<()> {
    for len in [1, 64, 65, 1500] {
        Call::new(dtype, [3, 1], [1, 1500], d).check(trial, &[len])?;
    }
    Call::new(dtype, [8, 2], [4, 1100], d).check(trial, &[4, 130, 1099])?;
    Call::new(dtype, [5, 5], [1, 40], d).check(trial, &[33]).map(drop)
}

/// The number of threads decides which rows share a tile, and a window gives each row its own keys.
fn threads(trial: &mut Trial) -> Result<()> {
    let [q, k, v] = [[2, 6, 45, 40], [2, 2, 300, 40], [2, 2, 300, 40]].map(|shape| {
        Tensor::from_slice(trial.stream, &trial.random.gaussian(shape.iter().product(), DType::F32), shape)
    });
    let q = q?;
    let k = k?;
    let v = v?;
    let [alone, crowd] = [1, 7].map(|threads| {
        let stream = trial.with_threads(threads)?;
        let mut out = Tensor::zeros(trial.stream, DType::F32, q.shape())?;
        Attention::new().causal().window(100).run(&stream, &q, &k, &v, &mut out)?;
        out.view().to_f32_vec(&stream)
    });
    trial.identical(&crowd?, &alone?);
    Ok(())
}

/// Every kernel, on shapes that fill a real GPU.
fn large(trial: &mut Trial, dtype: DType) -> Result<()> {
    let sizes: &[_] = if *trial.stream.device() == Device::cpu() { &[128] } else { &[64, 128, 256, 512] };
    for &d in sizes {
        Call::new(dtype, [8, 2], [333, 400], d).check(trial, &[333, 400])?;
        Call::new(dtype, [8, 2], [1, 9000], d).check(trial, &[8191])?;
    }
    Ok(())
}

fn head_sizes(trial: &mut Trial) -> Result<()> {
    let (bf16, f16, f32) = (DType::Bf16, DType::F16, DType::F32);
    let many = [(bf16, 8), (bf16, 40), (f16, 80), (bf16, 256), (f32, 8), (f32, 136)].map(|kind| (kind, 19));
    let few = [(bf16, 24), (f16, 96), (f16, 200), (f32, 256)].map(|kind| (kind, 1));
    for ((dtype, d), queries) in many.into_iter().chain(few) {
        Call::new(dtype, [2, 1], [queries, 1100], d).check(trial, &[70, 141])?;
    }
    Ok(())
}

/// Heads of more than one slice, whole and split. A NaN in either slice of a value spoils only the rows that see it.
fn wide_heads(trial: &mut Trial) -> Result<()> {
    for (dtype, queries) in [(DType::Bf16, 1), (DType::Bf16, 19), (DType::F32, 2)] {
        let call = |capacity, d| Call { sinks: true, ..Call::new(dtype, [4, 1], [queries, capacity], d) };
        Call { page_len: Some(16), ..call(256, 512) }.check(trial, &[70])?;
        call(40, 264).check(trial, &[37])?;
        for channel in [9, 500] {
            let call = call(40, 512);
            let inputs = call.inputs(trial, &[40], &|[_, _, v]| v[39 * 512 + channel] = f32::NAN)?;
            let got = call.run(trial, call.op(&inputs), &inputs)?;
            let want = call.reference(&inputs.values, &[40]).0;
            trial.confined(&got, &want, 512, |row| row % queries == queries - 1, call.bound());
        }
    }
    Ok(())
}

fn views(trial: &mut Trial) -> Result<()> {
    for round in 0..16 {
        let mut operands = [(); 4].map(|()| (trial.random.pick(&DType::FLOATS), trial.random.pick(&Placement::ALL)));
        // Half the calls suit the matrix cores, and the others' keys and values differ in type.
        let [k, v] = if round % 2 == 0 {
            [(DType::Bf16, Placement::Padded); 2]
        } else {
            [(DType::F32, operands[1].1), operands[2]]
        };
        (operands[1], operands[2]) = (k, v);
        Call { operands, ..Call::new(DType::F32, [4, 2], [[2, 11][round / 2 % 2], 30], 40) }.check(trial, &[30, 12])?;
    }
    let unaligned = Call { operands: [(DType::F16, Placement::Odd); 4], ..Call::new(DType::F16, [2, 1], [3, 9], 16) };
    unaligned.check(trial, &[9]).map(drop)
}

fn empty(trial: &mut Trial) -> Result<()> {
    Call::new(DType::Bf16, [2, 1], [3, 5], 64).check(trial, &[])?;
    Call::new(DType::Bf16, [2, 1], [0, 5], 64).check(trial, &[5])?;
    Call::new(DType::Bf16, [0, 1], [3, 5], 64).check(trial, &[5])?;
    Call::new(DType::Bf16, [2, 1], [3, 0], 64).check(trial, &[0]).map(drop)
}

/// A query that sees no key gives zeros, whether or not the cache is split.
fn hidden_rows(trial: &mut Trial) -> Result<()> {
    for (dtype, d) in KERNELS {
        for (queries, capacity, len) in [(1, 1, 0), (1, 1100, 0), (5, 1100, 2), (70, 9, 3)] {
            let got = Call::new(dtype, [1, 1], [queries, capacity], d).check(trial, &[len as u32])?;
            trial.identical(&got[..(queries - len) * d], &vec![0.0; (queries - len) * d]);
        }
    }
    Ok(())
}

/// Scores whose exponentials overflow, and scores that are all far below zero.
fn huge_scores(trial: &mut Trial) -> Result<()> {
    for (queries, sign) in [(1, 1.0), (1, -1.0), (70, 1.0), (70, -1.0)] {
        for (dtype, d) in KERNELS {
            let call = Call { scale: Some(0.125), ..Call::new(dtype, [1, 1], [queries, 1100], d) };
            let inputs = call.inputs(trial, &[300], &|[q, k, _]| {
                // Whole numbers keep the products exact, however large their sum.
                q.iter_mut().chain(k.iter_mut()).for_each(|value| *value = value.round());
                q.iter_mut().step_by(d).for_each(|q| *q = 25.0 * sign);
                k.iter_mut().step_by(d).take(300).for_each(|k| *k = 32.0);
            })?;
            let got = call.run(trial, call.op(&inputs).key_len(300), &inputs)?;
            trial.close(&got, &call.reference(&inputs.values, &[300]).0, call.bound());
        }
    }
    Ok(())
}

/// Each run of 128 keys has scores above or below the last's: by a little, which a kernel may let pass without moving
/// its peak, or by much. There are too many rows for the keys to be split.
fn drifting_scores(trial: &mut Trial) -> Result<()> {
    let drifts = [(0.0, 1.0), (0.0, -1.0), (0.0, 9.0), (0.0, -9.0), (-40.0, 1.0), (40.0, -2.0)];
    for ((start, slope), scale) in drifts.into_iter().flat_map(|drift| [(drift, 0.125), (drift, -0.125)]) {
        let (dtype, d) = trial.random.pick(&KERNELS[..2]);
        let call = Call { scale: Some(scale), ..Call::new(dtype, [4, 2], [40, 1000], d) };
        let call = Call { batch: 40, ..call };
        let lens = [1000; 40];
        let inputs = call.inputs(trial, &lens, &|[q, k, _]| {
            q.iter_mut().step_by(d).for_each(|q| *q = 16.0);
            k.iter_mut().step_by(d).enumerate().for_each(|(key, k)| *k = start + slope * (key % 1000 / 128) as f32);
        })?;
        let got = call.run(trial, call.op(&inputs), &inputs)?;
        for row in [0, 39, 170, 6399] {
            trial.close(&got[row * d..][..d], &call.reference_row(&inputs.values, &lens, row).0, call.bound());
        }
    }
    Ok(())
}

/// A kernel may start before the one that writes its length has ended.
fn length_from_the_last_op(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let call = Call::new(DType::Bf16, [4, 1], [1, 1100], 64);
    let wanted = [1100u32, 3, 600, 129];
    let inputs = call.inputs(trial, &[1100], &|_| ())?;
    let lens = Tensor::from_slice(stream, &wanted, [4, 1])?;
    let [q, k, v] = inputs.qkv.each_ref().map(Fenced::view);
    let mut len = Tensor::zeros(stream, DType::U32, [1])?;
    let mut out = trial.output(DType::Bf16, &[4, 1, 4, 1, 64], Placement::Plain)?;
    let graph = stream.capture(|| {
        (0..4).try_for_each(|round| {
            crate::copy(stream, lens.view().select(0, round)?, &mut len)?;
            call.op(&inputs).key_len(&len).run(stream, q, k, v, out.view_mut().select(0, round)?)
        })
    })?;
    (0..3).try_for_each(|_| stream.replay(&graph))?;
    let got = trial.read(&out)?;
    let want = wanted.map(|len| call.reference(&inputs.values, &[len]).0);
    got.chunks(4 * 64).zip(want).for_each(|(got, want)| trial.close(got, &want, call.bound()));
    Ok(())
}

/// The same for its table, which holds pages that are out of range before each call.
fn pages_from_the_last_op(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let call = Call { page_len: Some(16), ..Call::new(DType::Bf16, [4, 1], [1, 4096], 64) };
    let inputs = call.inputs(trial, &[4000], &|_| ())?;
    let right = inputs.table.as_ref().expect("the call is paged").view().transpose(0, 1)?;
    let wrong = Tensor::from_slice(stream, &[u32::MAX; 256], [1, 256])?;
    let [q, k, v] = inputs.qkv.each_ref().map(Fenced::view);
    let mut table = Tensor::zeros(stream, DType::U32, [1, 256])?;
    let mut out = trial.output(DType::Bf16, &[4, 1, 4, 1, 64], Placement::Plain)?;
    let graph = stream.capture(|| {
        (0..4).try_for_each(|round| {
            [wrong.view(), wrong.view(), right].into_iter().try_for_each(|new| crate::copy(stream, new, &mut table))?;
            call.op(&inputs).pages(&table).key_len(4000).run(stream, q, k, v, out.view_mut().select(0, round)?)
        })
    })?;
    (0..3).try_for_each(|_| stream.replay(&graph))?;
    let got = trial.read(&out)?;
    trial.close(&got, &call.reference(&inputs.values, &[4000]).0.repeat(4), call.bound());
    Ok(())
}

/// The first key has nearly all the weight and no value. The others' weights are 2^-15, a subnormal in f16.
fn faint_keys(trial: &mut Trial) -> Result<()> {
    let (dtype, d) = KERNELS[1];
    for queries in [1, 20] {
        let call = Call { scale: Some(std::f32::consts::LN_2), ..Call::new(dtype, [1, 1], [queries, 1100], d) };
        let inputs = call.inputs(trial, &[300], &|[q, k, v]| {
            q.iter_mut().enumerate().for_each(|(at, q)| *q = u8::from(at % d == 0).into());
            k.iter_mut().step_by(d).take(300).for_each(|k| *k = 0.0);
            k[0] = 15.0;
            v[..d].fill(0.0);
        })?;
        let got = call.run(trial, call.op(&inputs).key_len(300), &inputs)?;
        trial.close(&got, &call.reference(&inputs.values, &[300]).0, call.bound());
    }
    Ok(())
}

/// A bad query spoils its own row, and a bad key or value only the rows of its head that see it.
fn nan_stays_in_its_rows(trial: &mut Trial) -> Result<()> {
    for ((dtype, d), queries) in KERNELS.into_iter().flat_map(|kernel| [(kernel, 6), (kernel, 40), (kernel, 150)]) {
        for (operand, bad) in [(0, f32::NAN), (1, f32::NAN), (2, f32::NAN), (2, f32::INFINITY)] {
            let call = Call::new(dtype, [2, 2], [queries, 300], d);
            let len = 300;
            let line = if operand == 0 { 3 } else { len - queries + 3 };
            let inputs = call.inputs(trial, &[len as u32], &|values| values[operand][line * d + 9] = bad)?;
            let got = call.run(trial, call.op(&inputs), &inputs)?;
            let want = call.reference(&inputs.values, &[len as u32]).0;
            let spoiled = if operand == 0 { 3..4 } else { 3..queries };
            trial.confined(&got, &want, d, |row| spoiled.contains(&row), call.bound());
        }
    }
    Ok(())
}

/// The sequence with the bad length is left alone, and the other is done.
fn bad_length(trial: &mut Trial) -> Result<()> {
    // The last has many rows, and too few keys to split.
    let shapes = [(1, 1100, 1101), (1, 20, u32::MAX), (1, 1100, 1 << 31), (70, 200, 201)];
    for ((dtype, d), (queries, capacity, bad)) in KERNELS.into_iter().cycle().zip(shapes) {
        let stream = trial.stream;
        let call = Call { batch: 2, ..Call::new(dtype, [1, 1], [queries, capacity], d) };
        let inputs = call.inputs(trial, &[9, 9], &|_| ())?;
        let lens = Tensor::from_slice(stream, &[bad, 9], [2])?;
        let [q, k, v] = inputs.qkv.each_ref().map(Fenced::view);
        let each = queries * d;
        let mut out = trial.in_place(dtype, &call.shapes()[0], Placement::Plain, &vec![7.0; 2 * each])?;
        call.op(&inputs).key_len(&lens).run(stream, q, k, v, out.view_mut())?;
        trial.refused(stream.synchronize(), "key length of an attention was out of range");
        let got = trial.read(&out)?;
        trial.identical(&got[..each], &vec![7.0; each]);
        trial.close(&got[each..], &call.reference(&inputs.values, &[9, 9]).0[each..], call.bound());
    }
    Ok(())
}

/// A call between the replays outgrows the scratch memory that the graph was captured with.
fn position_under_a_graph(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let call = Call::new(DType::Bf16, [2, 1], [1, 1100], 64);
    let inputs = call.inputs(trial, &[1100], &|_| ())?;
    let mut position = Tensor::zeros(stream, DType::U32, [1])?;
    let [q, k, v] = inputs.qkv.each_ref().map(Fenced::view);
    let mut out = trial.output(DType::Bf16, &call.shapes()[0], Placement::Plain)?;
    let graph = stream.capture(|| call.op(&inputs).position(&position).run(stream, q, k, v, out.view_mut()))?;
    Call { heads: 16, ..call }.check(trial, &[200])?;
    for at in [1099, 0, 200] {
        trial.context(format!("position {at}"));
        position.view_mut().copy_from_slice(stream, &[at])?;
        stream.replay(&graph)?;
        let got = trial.read(&out)?;
        let direct = call.run(trial, call.op(&inputs).position(at as usize), &inputs)?;
        trial.close(&got, &call.reference(&inputs.values, &[at + 1]).0, call.bound());
        trial.identical(&got, &direct);
    }
    position.view_mut().copy_from_slice(stream, &[1100u32])?;
    stream.replay(&graph)?;
    trial.refused(stream.synchronize(), "out of range");
    Ok(())
}

fn refusals(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let op = Attention::new();
    let zeros = |shape: &[usize]| Tensor::zeros(stream, DType::F32, shape);
    let run =
        |op: Attention, q: &[usize], k: &[usize]| op.run(stream, &zeros(q)?, &zeros(k)?, &zeros(k)?, &mut zeros(q)?);
    let (q, k) = ([1, 4, 2, 8], [1, 2, 5, 8]);
    trial.refused(run(op, &q[1..], &k), "[batch, heads, len, d]");
    trial.refused(run(op, &q, &[2, 2, 5, 8]), "agree in batch and d");
    trial.refused(run(op, &q, &[1, 3, 5, 8]), "must divide");
    trial.refused(run(op, &q, &[1, 0, 5, 8]), "must divide");
    trial.refused(run(op, &[1, 4, 2, 12], &[1, 2, 5, 12]), "head size is 12");
    trial.refused(run(op, &[1, 4, 2, 520], &[1, 2, 5, 520]), "head size is 520");
    trial.refused(run(op.scale(f32::NAN), &q, &k), "scale");
    trial.refused(run(op.key_len(6), &q, &k), "past the 5 keys");
    trial.refused(run(op.position(4), &q, &k), "key length 6");
    trial.refused(run(op.key_len(&Tensor::zeros(stream, DType::U32, [2])?), &q, &k), "not one value or [1]");
    let (queries, keys, mut out) = (zeros(&q)?, zeros(&k)?, zeros(&q)?);
    trial.refused(op.run(stream, &queries, &keys, &queries, &mut out), "v is [1, 4, 2, 8]");
    trial.refused(op.run(stream, &Tensor::zeros(stream, DType::U32, q)?, &keys, &keys, &mut out), "q is u32");
    trial.refuses_the_host(&k, |v| op.run(stream, &queries, &keys, v, &mut out))
}

fn many_sequences(trial: &mut Trial) -> Result<()> {
    let lens = Vec::from_iter((0..65_536 + 17).map(|sequence| 1 + sequence % 3));
    Call::new(DType::Bf16, [1, 1], [1, 3], 8).check(trial, &lens)?;
    Call::new(DType::F32, [1, 1], [1, 3], 8).check(trial, &lens).map(drop)
}

/// The scores of these four heads would take 128 GiB in bf16.
fn long_context(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let len = 131_072;
    let call = Call::new(DType::Bf16, [4, 1], [len, len], 64);
    let inputs = call.inputs(trial, &[len as u32], &|_| ())?;
    let mut out = Tensor::zeros(stream, DType::Bf16, call.shapes()[0])?;
    let [q, k, v] = inputs.qkv.each_ref().map(Fenced::view);
    let outcome = call.op(&inputs).run(stream, q, k, v, &mut out);
    let Queue::Gpu(queue) = &stream.queue else { unreachable!("the case needs a GPU") };
    let scratch = queue.scratch(0)?.len();
    trial.ensure(outcome.is_ok() && scratch <= 1024 * len, || format!("{outcome:?}, with {scratch} bytes of scratch"));
    for row in [0, len - 1, len + 70_000, 4 * len - 1] {
        let got = out.view().rows("check")?.select(0, row)?.to_f32_vec(stream)?;
        trial.close(&got, &call.reference_row(&inputs.values, &[len as u32], row).0, call.bound());
    }
    Ok(())
}

/// One far tensor is the queries, keys and values: first as many sequences, and then as one long one.
fn far_offsets(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let last = trial.random.gaussian(64, DType::Bf16);
    let (far, mut out) = (Far::new(stream, &last)?, Far::new(stream, &[f32::NAN; 64])?);
    let x = far.view()?.reshape([Far::ROWS, 1, 1, 64])?;
    Attention::new().run(stream, x, x, x, out.view_mut()?.reshape(x.shape())?)?;
    trial.identical(&out.last(stream)?, &last);

    // At this scale the last key, which is the query, takes all the weight.
    let x = x.transpose(0, 2)?;
    let mut out = Tensor::zeros(stream, DType::Bf16, [1, 1, 1, 64])?;
    Attention::new().scale(1.0).run(stream, x.narrow(2, Far::ROWS - 1..Far::ROWS)?, x, x, &mut out)?;
    trial.identical(&out.view().to_f32_vec(stream)?, &last);
    Ok(())
}
