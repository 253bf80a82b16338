use super::cases::{Call, Values};
use crate::error::require;
use crate::ops::attention::linear;
use crate::testing::{
    COLD_BYTES, Measurement, Options, Random, Report, bound, or, poison, round_all, sampled_rows_error, time,
};
use crate::{Activations, Attention, CacheWrite, DType, DeviceKind, Format, Result, Stream, Tensor, copy};

/// As in Llama-3-8B.
const HEADS: [usize; 2] = [32, 8];
const D: usize = 128;
/// As the engine has them on a GPU.
const PAGE_LEN: usize = 128;
/// Random heads repeat after so many. A prime, so that no two tiles of a sequence are alike.
const DISTINCT_HEADS: usize = 4099;
/// How the name of an op ends whose cache is in fp8, which is no `Format`.
pub(crate) const FP8_SUFFIX: &str = "_fp8";

/// A call whose sequences hold the same values, each in memory of its own.
#[derive(Clone, Copy)]
struct Case {
    op: &'static str,
    call: Call,
    sequences: usize,
    cache: DType,
    is_paged: bool,
}

/// Attention of M queries over N keys. The format is that of the keys and values. The queries are bf16, or f16 like those.
///
/// First comes one causal sequence, whose prefill in bf16 is followed by linear attention on as many tokens and heads.
/// A GPU goes on to the calls that a server makes.
pub(crate) fn attention(stream: &Stream, options: &Options, report: Report) -> Result<()> {
    let is_cpu = stream.device().kind() == DeviceKind::Cpu;
    let (tokens, caches): (&[_], &[_]) = if is_cpu { (&[1, 256], &[4096]) } else { (&[1, 2048, 8192], &[4096, 32768]) };
    // Of the chosen formats, those that a cache can have.
    let dtypes = or(&options.formats, &[Format::Bf16]).iter().filter_map(|format| format.name().parse().ok());
    let dtypes = Vec::from_iter(dtypes);
    require!(!dtypes.is_empty(), Argument, "bench", "attention takes f32, f16, bf16, q8_0 or q4_0");
    for &cache in &dtypes {
        for &m in or(&options.tokens, tokens) {
            for &n in if m <= 16 { caches } else { std::slice::from_ref(&m) } {
                let call = Call::new(DType::Bf16, HEADS, [m, n], D);
                if report(Case { op: "attention", call, sequences: 1, cache, is_paged: false }.measure(stream)?)
                    .is_break()
                {
                    return Ok(());
                }
            }
            let linear = (m > 16 && cache == DType::Bf16).then(|| linear::bench::measure(stream, HEADS[0], m, D));
            if linear.transpose()?.is_some_and(|case| report(case).is_break()) {
                return Ok(());
            }
        }
    }
    if is_cpu || !options.tokens.is_empty() {
        return Ok(());
    }
    let dtypes = if options.formats.is_empty() { vec![DType::Bf16, DType::Fp8, DType::Q8_0] } else { dtypes };
    for case in serving_cases(&dtypes) {
        if report(case.measure(stream)?).is_break() {
            break;
        }
    }
    Ok(())
}

/// Each shape without pages in bf16, and then with pages in each of `dtypes`.
fn serving_cases(dtypes: &[DType]) -> Vec<Case> {
    let call = |heads, lens, d| Call::new(DType::Bf16, heads, lens, d);
    let mut shapes = Vec::new();
    for d in [64, 128, 256] {
        shapes.push((["mha", "mha_paged", "mha_fp8"], 1, Call { causal: false, ..call([24, 24], [4608, 4608], d) }));
    }
    for d in [256, 512] {
        shapes.push((["gqa", "gqa_paged", "gqa_fp8"], 1, call([16, 2], [4096, 4096], d)));
    }
    for d in [64, 128, 256] {
        shapes.push((["batch", "batch_paged", "batch_fp8"], 64, call(HEADS, [1, 2048], d)));
    }
    for queries in [1, 2048] {
        shapes.push((
            ["swa", "swa_paged", "swa_fp8"],
            1,
            Call { window: Some(1024), ..call(HEADS, [queries, 8192], D) },
        ));
    }

    let mut cases = Vec::new();
    for ([unpaged, paged, fp8], sequences, call) in shapes {
        cases.push(Case { op: unpaged, call, sequences, cache: DType::Bf16, is_paged: false });
        for &cache in dtypes {
            cases.push(Case {
                op: if cache == DType::Fp8 { fp8 } else { paged },
                call,
                sequences,
                cache,
                is_paged: true,
            });
        }
    }
    cases
}

impl Case {
    /// Of the queries and the output. The fastest kernels take no mix of the two 16-bit types.
    fn dtype(self) -> DType {
        if self.cache == DType::F16 { DType::F16 } else { DType::Bf16 }
    }

    fn measure(self, stream: &Stream) -> Result<Measurement> {
        let Self { op, call, sequences, cache, is_paged } = self;
        let Call { heads, kv_heads, queries, capacity, d, .. } = call;
        let dtype = self.dtype();
        let mut random = Random::named("attention");
        let pools = [(); 3].map(|()| random.gaussian(DISTINCT_HEADS * d, dtype));
        let shapes = call.shapes();
        let repeated = |pool: &[f32], i: usize| {
            let len = shapes[i].iter().product::<usize>();
            let mut values = pool.repeat(len.div_ceil(pool.len()));
            values.truncate(len);
            values
        };
        let [q, k, v] = [0, 1, 2].map(|i| Tensor::from_slice(stream, &repeated(&pools[i], i), shapes[i]));
        let sources = [q?, k?, v?];

        let page_len = if is_paged { PAGE_LEN } else { capacity };
        let mut pages = Vec::from_iter(0..(sequences * capacity / page_len) as u32);
        if is_paged {
            random.shuffle(&mut pages);
        }
        let table = Tensor::from_slice(stream, &pages, [sequences, capacity / page_len])?;
        let lens = Tensor::from_slice(stream, &vec![capacity as u32; sequences], [sequences])?;
        let mut attention = if call.causal { Attention::new().causal() } else { Attention::new() };
        if let Some(size) = call.window {
            attention = attention.window(size);
        }
        if is_paged {
            attention = attention.pages(&table).key_len(&lens);
        }

        let keys_read = capacity.min(call.window.map_or(capacity, |size| size + queries - 1));
        let q_bytes = sequences * heads * queries * d * dtype.size();
        let cache_bytes = 2 * sequences * kv_heads * keys_read * d / cache.block_len() * cache.size();
        let copies = (0..COLD_BYTES.div_ceil(q_bytes + cache_bytes)).map(|_| self.operands(stream, &sources, &pages));
        let copies = copies.collect::<Result<Vec<_>>>()?;
        let mut out = Tensor::zeros(stream, dtype, [sequences, heads, queries, d])?;
        poison(stream, out.view_mut().rows("bench")?)?;
        let seconds = time(stream, copies.len(), |copy| {
            let [q, k, v] = &copies[copy];
            attention.run(stream, q, k.view().transpose(0, 1)?, v.view().transpose(0, 1)?, &mut out)
        })?;

        let qkv = [0, 1, 2].map(|i| repeated(&round_all(if i == 0 { dtype } else { cache }, &pools[i]), i));
        let values = Values { qkv, ..Values::default() };
        let reference = |row| call.reference_row(&values, &[capacity as u32], row % (heads * queries)).0;
        let keys_seen =
            |later: usize| call.window.unwrap_or(capacity).min(capacity - if call.causal { later } else { 0 });
        Ok(Measurement {
            op,
            format: if cache == DType::Fp8 { Format::Bf16 } else { cache.name().parse()? },
            activations: Activations::Native,
            shape: [queries, capacity, d],
            tiling: None,
            seconds,
            error: sampled_rows_error(stream, out.view().rows("bench")?, &reference)?,
            bound: bound(&[dtype]),
            bytes: (2 * q_bytes + cache_bytes) as f64,
            operations: (4 * sequences * heads * d * (0..queries).map(keys_seen).sum::<usize>()) as f64,
        })
    }

    /// Every sequence's queries, and caches of `[kv heads, pages, page length, d]` that hold them in these `pages`.
    fn operands(self, stream: &Stream, [q, k, v]: &[Tensor; 3], pages: &[u32]) -> Result<[Tensor; 3]> {
        let Call { heads, kv_heads, queries, capacity, d, .. } = self.call;
        let mut all_queries = Tensor::zeros(stream, self.dtype(), [self.sequences, heads, queries, d])?;
        copy(stream, q.view().broadcast(all_queries.shape())?, &mut all_queries)?;

        let page_len = self.sequences * capacity / pages.len();
        let shape = [kv_heads, pages.len(), page_len, d / self.cache.block_len()];
        let mut keys = Tensor::zeros(stream, self.cache, shape)?;
        let mut values = Tensor::zeros(stream, self.cache, shape)?;
        let new = (k.view().select(0, 0)?.transpose(0, 1)?, v.view().select(0, 0)?.transpose(0, 1)?);
        for own in pages.chunks(capacity / page_len) {
            let slots = own.iter().flat_map(|page| page * page_len as u32..(page + 1) * page_len as u32);
            let slots = Tensor::from_slice(stream, &Vec::from_iter(slots), [capacity])?;
            let caches = (keys.view_mut().transpose(0, 1)?, values.view_mut().transpose(0, 1)?);
            CacheWrite::new(0).slots(&slots).run(stream, new, caches)?;
        }
        Ok([all_queries, keys, values])
    }
}
