//! The settings beyond plain and causal attention, alone and together.

use super::Call;
use crate::ops::attention::kv_append::encoded_cases::fp8;
use crate::testing::{Case, Fenced, Needs, Placement, Trial, sweep};
use crate::{Attention, DType, Result, Tensor};

type Body = fn(&mut Trial, Call) -> Result<()>;

/// The queries' type, the cache's, and the head size.
const SERVED: [(DType, DType, usize); 8] = [
    (DType::Bf16, DType::Fp8, 64),
    (DType::F16, DType::Q4_0, 64),
    (DType::Bf16, DType::Bf16, 128),
    (DType::Bf16, DType::Q8_0, 128),
    (DType::F16, DType::F16, 256),
    (DType::F16, DType::Fp8, 256),
    (DType::Bf16, DType::Bf16, 512),
    (DType::Bf16, DType::Q8_0, 512),
];

pub(super) fn cases() -> Vec<Case> {
    let bodies: [(&str, Body); 10] = [
        ("window", window),
        ("soft-cap", soft_cap),
        ("sinks", sinks),
        ("mask", mask),
        ("ragged", ragged),
        ("paged", paged),
        ("freed-pages", freed_pages),
        ("together", together),
        ("edge/bad-start", bad_start),
        ("edge/bad-page", bad_page),
    ];
    let mut cases = vec![
        sweep("attention", 5, anything),
        Case::new("attention/unsplit", unsplit).needs(Needs::Wgmma),
        Case::new("attention/hopper-tiles", hopper_tiles).needs(Needs::Wgmma),
        Case::new("attention/large/paged", large_paged).needs(Needs::Hardware).needs(Needs::Gpu),
        Case::new("attention/encoded", encoded),
        Case::new("attention/packed", packed),
        Case::new("attention/decoded-copy", decoded_copy),
        Case::new("attention/edge/packed-codes", packed_codes),
        Case::new("attention/large/encoded", large_encoded).needs(Needs::Hardware).needs(Needs::Gpu),
        Case::new("attention/refusals/settings", refusals),
        Case::new("attention/edge/batch-under-a-graph", batch_under_a_graph).needs(Needs::Gpu),
    ];
    for (dtype, cache, d) in SERVED {
        let case =
            Case::new(format!("attention/large/served/{cache}/{d}"), move |trial| served(trial, dtype, cache, d));
        cases.push(case.needs(Needs::Hardware).needs(Needs::Gpu));
    }
    // Many rows, few, and one query on the matrix cores, and the kernel that uses none. All can split their keys.
    let calls = [(DType::Bf16, 37), (DType::Bf16, 3), (DType::Bf16, 1), (DType::F32, 5)];
    let calls = calls.map(|(dtype, queries)| Call::new(dtype, [2, 1], [queries, 512], 64));
    for (name, body) in bodies {
        cases.push(Case::new(format!("attention/{name}"), move |t| calls.iter().try_for_each(|&call| body(t, call))));
    }
    cases
}

fn window(trial: &mut Trial, call: Call) -> Result<()> {
    for (size, causal) in [(1, true), (20, true), (300, true), (1 << 40, true), (2, false), (70, false)] {
        Call { window: Some(size), causal, ..call }.check(trial, &[2, 450])?;
    }
    Ok(())
}

/// A cap that flattens most scores, and one so high that their ratio to it is lost beside 1.
fn soft_cap(trial: &mut Trial, call: Call) -> Result<()> {
    for cap in [0.5, 4.0, 1e6] {
        Call { soft_cap: Some(cap), ..call }.check(trial, &[150])?;
    }
    Ok(())
}

/// A sink counts once, however the keys are split, and also for a query with no key.
fn sinks(trial: &mut Trial, call: Call) -> Result<()> {
    for lens in [&[2][..], &[300], &[0, 1, 2, 3, 4, 5, 6]] {
        Call { sinks: true, ..call }.check(trial, lens)?;
    }
    Ok(())
}

fn mask(trial: &mut Trial, call: Call) -> Result<()> {
    let masks = [
        (DType::U8, Placement::Odd, [true; 4]),
        (DType::U8, Placement::Plain, [true, false, false, true]),
        (DType::U8, Placement::Plain, [false, true, true, false]),
        (DType::F32, Placement::Transposed, [false, false, true, true]),
        (DType::Bf16, Placement::Padded, [false, true, true, true]),
    ];
    for (mask, causal) in masks.into_iter().zip([false, true].into_iter().cycle()) {
        Call { mask: Some(mask), causal, ..call }.check(trial, &[3, 200])?;
    }
    Ok(())
}

/// Sequences of different numbers of queries, one with none, that go to the same kernel as the call.
fn in_ragged(call: Call) -> Call {
    let starts: &[u32] = if call.queries > 8 { &[0, 1, 1, 41, 50] } else { &[0, 3, 3, 4, 10] };
    Call { batch: 4, starts: Some(starts), queries: starts[4] as usize, ..call }
}

fn ragged(trial: &mut Trial, call: Call) -> Result<()> {
    in_ragged(call).check(trial, &[300, 9, 40, 77])?;
    Call { causal: false, ..in_ragged(call) }.check(trial, &[0, 0, 5, 512]).map(drop)
}

fn paged(trial: &mut Trial, call: Call) -> Result<()> {
    for (page_len, placement) in [(1, Placement::Plain), (16, Placement::Padded), (256, Placement::Plain)] {
        let operands = call.operands.map(|(dtype, _)| (dtype, placement));
        Call { page_len: Some(page_len), heads: 4, kv_heads: 2, operands, ..call }.check(trial, &[45, 290])?;
    }
    Ok(())
}

/// A server frees the pages behind a window, and leaves in their entries the number of a page that holds NaN.
fn freed_pages(trial: &mut Trial, call: Call) -> Result<()> {
    for (page_len, window) in [(128, 100), (16, 300), (128, 1)] {
        let call = Call { page_len: Some(page_len), window: Some(window), has_junk_page: true, ..call };
        call.check(trial, &[500, 127 + call.queries as u32 + window as u32])?;
    }
    Ok(())
}

/// As a server calls it, with pages of one tile: a few sequences that decode, more than there are SMs, and prompts.
fn large_paged(trial: &mut Trial) -> Result<()> {
    let call = |queries| Call { page_len: Some(128), ..Call::new(DType::F16, [16, 4], [queries, 512], 128) };
    call(1).check(trial, &[512, 1, 129])?;
    call(1).check(trial, &Vec::from_iter((1..=512).step_by(13)))?;
    call(150).check(trial, &[150, 256, 500]).map(drop)
}

fn together(trial: &mut Trial, call: Call) -> Result<()> {
    let mask = Some((DType::F32, Placement::Plain, [true; 4]));
    let call = Call { window: Some(90), soft_cap: Some(3.0), sinks: true, page_len: Some(8), mask, ..in_ragged(call) };
    call.check(trial, &[500, 0, 41, 140]).map(drop)
}

/// So many heads that `FlashWgmma` writes the results itself. In the last calls a block has several work tiles, and some
/// of those have no keys.
fn unsplit(trial: &mut Trial) -> Result<()> {
    let call = Call::new(DType::Bf16, [136, 68], [37, 320], 72);
    Call { window: Some(150), ..call }.check(trial, &[2, 300])?;
    Call { sinks: true, ..in_ragged(call) }.check(trial, &[300, 9, 20, 77])?;
    Call { page_len: Some(16), ..call }.check(trial, &[290])?;
    for out in [(DType::Bf16, Placement::Padded), (DType::F32, Placement::Plain)] {
        let [q, k, v, _] = call.operands;
        Call { queries: 200, operands: [q, k, v, out], ..call }.check(trial, &[131])?;
    }
    Ok(())
}

/// `FlashWgmma` with its short tiles and with each way to decode, and the kernels for many caches.
fn hopper_tiles(trial: &mut Trial) -> Result<()> {
    for (cache, d) in [(DType::Bf16, 256), (DType::Fp8, 128), (DType::Q8_0, 256)] {
        let call = Call { page_len: Some(64), ..Call::new(DType::Bf16, [4, 1], [40, 320], d) };
        with_cache(call, [cache; 2], Placement::Plain).check(trial, &[300, 40])?;
    }
    for queries in [1, 2] {
        Call::new(DType::Bf16, [136, 136], [queries, 80], 128).check(trial, &[77])?;
    }
    for (dtype, d) in [(DType::Bf16, 64), (DType::Bf16, 128), (DType::F16, 64), (DType::F16, 128)] {
        for cache in [DType::Fp8, DType::Q8_0, DType::Q4_0] {
            // On an H100, fewer than three blocks for each SM, and more.
            for heads in [136, 400] {
                let call = Call::new(dtype, [heads; 2], [1, 160], d);
                with_cache(call, [cache; 2], Placement::Plain).check(trial, &[149])?;
            }
        }
    }
    Ok(())
}

fn anything(trial: &mut Trial) -> Result<()> {
    let random = &mut trial.random;
    let dtype = random.pick(&DType::FLOATS);
    let kv_heads = 1 + random.size(3);
    let queries = random.size(200);
    let heads = [kv_heads * (1 + random.size(7)), kv_heads];
    let d = random.pick(&[64, 128, 128, 256, 512, 0]);
    let capacity = random.size(400_000 / heads[0] / queries.max(10));
    let d = if d == 0 { 8 * (1 + random.below(64)) } else { d };
    let capacity = (queries + capacity).next_multiple_of(128);
    let call = Call {
        causal: random.below(3) > 0,
        window: (random.below(4) == 0).then(|| random.size(capacity)),
        sinks: random.below(4) == 0,
        page_len: random.pick(&[None, None, Some(16), Some(128)]),
        operands: [(dtype, random.placement()); 4],
        ..Call::new(dtype, heads, [queries, capacity], d)
    };
    let cache = random.pick(&[dtype, dtype, dtype, DType::Fp8, DType::Q8_0, DType::Q4_0]);
    let call =
        if cache.is_float() || !d.is_multiple_of(32) { call } else { with_cache(call, [cache; 2], Placement::Plain) };
    let lens = Vec::from_iter((0..random.size(3)).map(|_| (queries + random.below(capacity - queries + 1)) as u32));
    call.check(trial, &lens).map(drop)
}

fn with_cache(call: Call, [k, v]: [DType; 2], placement: Placement) -> Call {
    Call { operands: [call.operands[0], (k, placement), (v, placement), call.operands[3]], ..call }
}

fn encoded(trial: &mut Trial) -> Result<()> {
    let bf16 = DType::Bf16;
    let f16 = DType::F16;
    let fp8 = DType::Fp8;
    let q8 = DType::Q8_0;
    let q4 = DType::Q4_0;
    // Each pairing on the matrix cores is a kernel, so only a few are simulated.
    for (dtype, cache, queries, d) in [(bf16, [q8, q4], 1, 64), (f16, [fp8, q8], 19, 96), (bf16, [bf16, fp8], 2, 40)] {
        let call = Call::new(dtype, [4, 2], [queries, 320], d);
        with_cache(call, cache, Placement::Padded).check(trial, &[300])?;
        Call { page_len: Some(16), ..with_cache(call, cache, Placement::Plain) }.check(trial, &[20, 67])?;
    }
    for (cache, placement) in [[q8, q4], [fp8, q8], [q4, fp8], [DType::F32, q8]].into_iter().zip(Placement::ALL) {
        with_cache(Call::new(DType::F32, [4, 2], [3, 40], 96), cache, placement).check(trial, &[33, 40])?;
    }
    Ok(())
}

/// Encoded caches whose bytes a GPU copies as they lie: whole, and in pages of which some are freed or out of range.
fn packed(trial: &mut Trial) -> Result<()> {
    let kinds = [([DType::Q8_0; 2], 1, 128), ([DType::Fp8, DType::Q4_0], 2, 64), ([DType::Q4_0, DType::Q8_0], 19, 64)];
    for (cache, queries, d) in kinds {
        let call = with_cache(Call::new(DType::Bf16, [2, 1], [queries, 512], d), cache, Placement::Plain);
        Call { capacity: 148, ..call }.check(trial, &[147, 21])?;
        Call { page_len: Some(16), window: Some(150), has_junk_page: true, ..call }.check(trial, &[301])?;
        bad_page(trial, call)?;
    }
    Ok(())
}

/// So many rows that a GPU decodes the cache first: all of it, or what is in a window.
fn decoded_copy(trial: &mut Trial) -> Result<()> {
    let call = |d| Call::new(DType::Bf16, [256, 2], [8, 512], d);
    let mixed = with_cache(call(40), [DType::Bf16, DType::Fp8], Placement::Padded);
    Call { capacity: 30, ..mixed }.check(trial, &[29, 3])?;
    let call = with_cache(Call { heads: 128, kv_heads: 1, ..call(64) }, [DType::Q8_0; 2], Placement::Plain);
    Call { page_len: Some(16), window: Some(57), has_junk_page: true, ..call }.check(trial, &[300])?;
    bad_page(trial, call)
}

/// Each of fp8's codes is a lone key's value, and so the result, in 16 bits and in f32.
fn packed_codes(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let shape = [256, 1, 16, 64];
    let (k, mut v) = (Tensor::zeros(stream, DType::Fp8, shape)?, Tensor::zeros(stream, DType::Fp8, shape)?);
    v.view_mut().upload(stream, &Vec::from_iter((0..=255u8).flat_map(|code| [code; 16 * 64])))?;
    let want = Vec::from_iter((0..=255).flat_map(|code| [f64::from(fp8(code)); 64]));
    for dtype in [DType::Bf16, DType::F32] {
        let q = Tensor::zeros(stream, dtype, [256, 1, 1, 64])?;
        let out = (dtype, q.shape(), Placement::Plain);
        let got = trial.twice(out, |mut out| Attention::new().key_len(1).run(stream, &q, &k, &v, &mut out))?;
        trial.confined(&got, &want, 64, |code| code & 127 == 127, 0.0);
    }
    Ok(())
}

/// As a server calls it: with few sequences, whose keys are split, and with many.
fn served(trial: &mut Trial, dtype: DType, cache: DType, d: usize) -> Result<()> {
    let call = |queries| {
        let call = Call { page_len: Some(128), sinks: true, ..Call::new(dtype, [8, 2], [queries, 640], d) };
        with_cache(call, [cache; 2], Placement::Plain)
    };
    let windowed = |queries| Call { window: Some(200), has_junk_page: true, ..call(queries) };
    windowed(1).check(trial, &[601, 1, 129])?;
    windowed(45).check(trial, &[533])?;
    Call { page_len: Some(16), ..call(37) }.check(trial, &[640, 20])?;
    Call { capacity: 128, ..call(1) }.check(trial, &Vec::from_iter(60..=128))?;
    Call { page_len: None, capacity: 204, ..call(190) }.check(trial, &[203, 190, 50, 201])?;
    // Room for so many rows that the long sequence's keys are not split.
    let starts: &[u32] = &[0, 1, 2, 3, 4, 5, 6, 7, 150];
    Call { capacity: 1280, starts: Some(starts), ..call(150) }.check(trial, &[1270, 1, 2, 3, 4, 5, 6, 150])?;
    // So many that an encoded cache is decoded first.
    windowed(260).check(trial, &[640])?;
    call(260).check(trial, &[601])?;
    bad_page(trial, Call { heads: 4, kv_heads: 1, capacity: 512, sinks: false, ..call(20) })
}

fn large_encoded(trial: &mut Trial) -> Result<()> {
    for (dtype, d) in [(DType::Q8_0, 128), (DType::Q4_0, 256), (DType::Fp8, 128)] {
        for (queries, lens) in [(1, [8191, 100]), (130, [333, 130])] {
            let call = Call { page_len: Some(32), ..Call::new(DType::Bf16, [8, 2], [queries, 8192], d) };
            with_cache(call, [dtype; 2], Placement::Plain).check(trial, &lens)?;
        }
    }
    Ok(())
}

/// The first sequence is done, and the second, whose range is too long, reversed or outside q, is left alone.
fn bad_start(trial: &mut Trial, call: Call) -> Result<()> {
    // Many rows have too few keys to split.
    let (heads, capacity) = if call.queries > 8 { (33, 200) } else { (1, call.capacity) };
    let call = Call { batch: 2, heads, capacity, queries: 6, starts: Some(&[0, 3, 6]), ..call };
    let stream = trial.stream;
    let inputs = call.inputs(trial, &[9, 9], &|_| ())?;
    let d = call.d;
    let [q, k, v] = inputs.qkv.each_ref().map(Fenced::view);
    let (want, _) = call.reference(&inputs.values, &[9, 9]);
    for (starts, longest) in [([0, 3, 2], 3), ([0, 3, 7], 4), ([0, 3, u32::MAX], 6), ([1, 3, 6], 2)] {
        trial.context(format!("{starts:?}, at most {longest}"));
        let mut out =
            trial.in_place(call.operands[3].0, &call.shapes()[0], Placement::Plain, &vec![7.0; heads * 6 * d])?;
        let tensor = Tensor::from_slice(stream, &starts, [3])?;
        call.op(&inputs).query_starts(&tensor, longest).key_len(9).run(stream, q, k, v, out.view_mut())?;
        trial.refused(stream.synchronize(), "start of a sequence's queries was out of range");
        let got = trial.read(&out)?;
        trial.close(&got[d..3 * d], &want[d..3 * d], call.bound());
        trial.identical(&got[3 * d..6 * d], &vec![7.0; 3 * d]);
    }
    Ok(())
}

fn bad_page(trial: &mut Trial, call: Call) -> Result<()> {
    let stream = trial.stream;
    let call = Call { page_len: Some(16), ..call };
    for bad in [512 / 16, u32::MAX] {
        let mut inputs = call.inputs(trial, &[200], &|_| ())?;
        let table = inputs.table.as_mut().expect("the call is paged");
        table.view_mut().select(0, 12)?.copy_from_slice(stream, &[bad])?;
        inputs.values.qkv[1..].iter_mut().for_each(|cache| cache[12 * 16 * call.d..].fill(0.0));
        let [q, k, v] = inputs.qkv.each_ref().map(Fenced::view);
        let mut out = trial.output(call.operands[3].0, &call.shapes()[0], Placement::Plain)?;
        call.op(&inputs).key_len(200).run(stream, q, k, v, out.view_mut())?;
        trial.refused(stream.synchronize(), "page of a cache was out of range");
        let got = trial.read(&out)?;
        trial.close(&got, &call.reference(&inputs.values, &[200]).0, call.bound());
    }
    Ok(())
}

/// One graph serves batches that are divided in different ways.
fn batch_under_a_graph(trial: &mut Trial) -> Result<()> {
    let call = Call::new(DType::Bf16, [2, 1], [8, 512], 64);
    let stream = trial.stream;
    let call = Call { batch: 2, starts: Some(&[0, 7, 8]), page_len: Some(16), ..call };
    let mut inputs = call.inputs(trial, &[512; 2], &|_| ())?;
    let mut lens = Tensor::zeros(stream, DType::U32, [2])?;
    let mut out = trial.output(DType::Bf16, &call.shapes()[0], Placement::Plain)?;
    let [q, k, v] = inputs.qkv.each_ref().map(Fenced::view);
    let graph = stream.capture(|| call.op(&inputs).key_len(&lens).run(stream, q, k, v, out.view_mut()))?;
    for (starts, new_lens) in [(&[0, 2, 8], [400, 6]), (&[0, 5, 8], [17, 512])] {
        lens.view_mut().copy_from_slice(stream, &new_lens)?;
        inputs.starts.as_mut().expect("the call is ragged").view_mut().copy_from_slice(stream, starts)?;
        stream.replay(&graph)?;
        let got = trial.read(&out)?;
        let call = Call { starts: Some(starts), ..call };
        trial.close(&got, &call.reference(&inputs.values, &new_lens).0, call.bound());
    }
    Ok(())
}

fn refusals(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let op = Attention::new();
    let floats = |shape: &[usize]| Tensor::zeros(stream, DType::F32, shape);
    let indices = |shape: &[usize]| Tensor::zeros(stream, DType::U32, shape);
    let (q, k) = (floats(&[2, 4, 3, 32])?, floats(&[2, 2, 6, 32])?);
    let run_on = |op: Attention, k: &Tensor| op.run(stream, &q, k, k, &mut floats(q.shape())?);
    let run = |op: Attention| run_on(op, &k);
    trial.refused(run(op.window(0)), "a window of 0");
    trial.refused(run(op.soft_cap(0.0)), "the soft cap is 0");
    trial.refused(run(op.soft_cap(f32::NAN)), "the soft cap is NaN");
    trial.refused(run(op.sinks(&floats(&[2])?)), "there are 4 heads");
    trial.refused(run(op.mask(&floats(&[3, 6])?)), "must be 1 or as in [2, 4, 3, 6]");
    trial.refused(run(op.mask(&floats(&[1, 2, 3, 6])?)), "the mask is [1, 2, 3, 6]");
    trial.refused(run(op.mask(&indices(&[1, 1, 3, 6])?)), "the mask is u32");
    trial.refused(run(op.query_starts(&indices(&[3])?, 3)), "ragged queries are [1,");
    trial.refused(run(op.query_starts(&indices(&[0])?, 3)), "not [batch + 1]");
    trial.refused(run(op.query_starts(&floats(&[3])?, 3)), "starts is f32");
    trial.refused(run(op.pages(&indices(&[2, 1])?)), "not a power of two");
    trial.refused(run(op.pages(&indices(&[3, 1])?)), "not [2, entries]");
    trial.refused(run_on(op.pages(&indices(&[2, 1])?), &floats(&[0, 2, 4, 32])?), "no pages");
    trial.refused(run_on(op.pages(&indices(&[2, 2])?).key_len(9), &floats(&[5, 2, 4, 32])?), "past the 8 keys");
    trial.refused(run_on(op, &Tensor::zeros(stream, DType::Q8_0, [2, 2, 6, 32])?), "k is [2, 2, 6, 1024]");
    trial.refused(run_on(op, &Tensor::zeros(stream, DType::U8, k.shape())?), "k is u8");
    let outputs = (&mut floats(q.shape())?, &mut floats(&[2, 4])?);
    trial.refused(op.run_with_log_sum_exp(stream, &q, &k, &k, outputs), "log_sum_exp is [2, 4]");
    trial.refuses_the_host(&[1, 1, 3, 6], |mask| run(op.mask(mask)))
}
