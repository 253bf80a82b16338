use super::settings::RowSettings;
use crate::testing::{Case, Needs, Placement, Trial, bound, sweep};
use crate::{DType, Result, Sample, SampleSettings, Tensor};

/// The columns of the outputs: a token and its alternatives.
const COLUMNS: usize = 4;

pub(crate) fn cases() -> Vec<Case> {
    let typed =
        DType::FLOATS.map(|dtype| Case::new(format!("sample/{dtype}"), move |trial| mixed(trial, dtype, 6, 301)));
    let others = [
        Case::new("sample/many-parts", |trial| mixed(trial, DType::F32, 10, 11_001)),
        Case::new("sample/large", |trial| mixed(trial, DType::F32, 48, 151_936)).needs(Needs::Hardware),
        Case::new("sample/distribution", distribution).needs(Needs::Hardware),
        sweep("sample", 3, |trial| {
            let (dtype, rows, vocab) =
                (trial.random.pick(&DType::FLOATS), trial.random.size(8), trial.random.size(20_000));
            mixed(trial, dtype, rows.max(1), vocab.max(1))
        }),
        Case::new("sample/refusals", refusals),
        Case::new("sample/edge/failed-rows", failed_rows),
    ];
    typed.into_iter().chain(others).collect()
}

/// The probability of each token, by sorting. `counts` and `mask` are the row's.
fn probabilities(logits: &[f32], settings: &SampleSettings, counts: &[u32], mask: &[u32]) -> Vec<f64> {
    let adjust = |(token, &logit): (usize, &f32)| {
        let mut logit = f64::from(logit);
        if settings.has_penalties() && counts[token] != 0 {
            let repetition = f64::from(settings.repetition_penalty);
            let drawn = f64::from(counts[token] & !Sample::IN_PROMPT);
            logit = if logit > 0.0 { logit / repetition } else { logit * repetition };
            logit -=
                f64::from(settings.presence_penalty) * drawn.min(1.0) + f64::from(settings.frequency_penalty) * drawn;
        }
        if settings.masked && mask[token / 32] >> (token % 32) & 1 == 0 { f64::NEG_INFINITY } else { logit }
    };
    let logits = Vec::from_iter(logits.iter().enumerate().map(adjust));
    let mut sorted = logits.clone();
    sorted.sort_by(|a, b| b.total_cmp(a));
    if settings.temperature == 0.0 {
        let first = logits.iter().position(|&logit| logit == sorted[0]);
        return (0..logits.len()).map(|token| f64::from(u8::from(Some(token) == first))).collect();
    }
    let top = sorted[0];
    let weight = |logit: f64| ((logit - top) / f64::from(settings.temperature)).exp();
    if let Some(&kth) = sorted.get((settings.top_k as usize).wrapping_sub(1)) {
        sorted.retain(|&logit| logit >= kth);
    }
    let mut wanted = f64::from(settings.top_p) * sorted.iter().map(|&logit| weight(logit)).sum::<f64>();
    let completes_nucleus = |logit: &&f64| {
        wanted -= weight(**logit);
        wanted <= 0.0
    };
    let floor = *sorted.iter().find(completes_nucleus).unwrap_or(&sorted[sorted.len() - 1]);
    let is_kept = |logit: f64| logit >= floor && weight(logit) >= f64::from(settings.min_p);
    let weights = Vec::from_iter(logits.iter().map(|&logit| if is_kept(logit) { weight(logit) } else { 0.0 }));
    let total: f64 = weights.iter().sum();
    weights.iter().map(|weight| weight / total).collect()
}

/// The token whose probability over its waiting time is the largest.
fn winner(probabilities: &[f64], settings: &SampleSettings) -> Result<u32> {
    let row: RowSettings = bytemuck::cast(settings.to_words()?);
    let speed = |&token: &u32| probabilities[token as usize] / -(-f64::from(row.uniform(token))).ln_1p();
    Ok((0..probabilities.len() as u32).max_by(|a, b| speed(a).total_cmp(&speed(b))).unwrap_or(0))
}

fn upload(trial: &Trial, rows: &[SampleSettings]) -> Result<Tensor> {
    let words = rows.iter().map(SampleSettings::to_words).collect::<Result<Vec<_>>>()?;
    Tensor::from_slice(trial.stream, words.as_flattened(), [rows.len(), SampleSettings::WORDS])
}

/// Rows with all manner of settings, in one call.
fn mixed(trial: &mut Trial, dtype: DType, rows: usize, vocab: usize) -> Result<()> {
    let (stream, mask_len) = (trial.stream, vocab.div_ceil(32));
    let placement = trial.random.placement();
    let (values, logits) = trial.gaussian(dtype, &[rows, vocab], placement)?;
    let random = &mut trial.random;
    let settings = Vec::from_iter((0..rows).map(|row| SampleSettings {
        temperature: [0.7, 0.0, 0.2, 1.0, 3.0][row % 5],
        top_k: random.pick(&[0, 0, 1, 5, 40, 2000]),
        top_p: random.pick(&[1.0, 0.95, 0.5, 0.01]),
        min_p: random.pick(&[0.0, 0.0, 0.1]),
        repetition_penalty: random.pick(&[1.0, 1.25]),
        presence_penalty: random.pick(&[0.0, 0.0, 0.5]),
        frequency_penalty: random.pick(&[0.0, 0.0, -0.25]),
        seed: random.below(1000) as u64,
        draw: row as u64,
        slot: (rows - 1 - row) as u32,
        masked: random.pick(&[false, true]),
        alternatives: random.pick(&[0, 1, 9]),
    }));
    let mut counts = Vec::from_iter((0..rows * vocab).map(|_| random.pick(&[0, 0, 0, 1, 3, Sample::IN_PROMPT])));
    let masks = Vec::from_iter((0..rows * mask_len).map(|_| random.below(1 << 32) as u32 | 1));

    let (words, mask_words) = (upload(trial, &settings)?, Tensor::from_slice(stream, &masks, [rows, mask_len])?);
    let mut counted = Tensor::from_slice(stream, &counts, [rows, vocab])?;
    let mut tokens = Tensor::zeros(stream, DType::U32, [rows, COLUMNS])?;
    let mut log_probs = trial.in_place(DType::F32, &[rows, COLUMNS], Placement::Padded, &vec![0.0; rows * COLUMNS])?;
    let op = Sample::new(&words).masks(&mask_words).counts(&mut counted);
    op.run(stream, logits.view(), &mut tokens, log_probs.view_mut())?;

    let (mut want_tokens, mut want_log_probs) = (vec![0; rows * COLUMNS], vec![0.0; rows * COLUMNS]);
    for (row, (settings, logits)) in settings.iter().zip(values.chunks(vocab)).enumerate() {
        let slot = settings.slot as usize;
        let token =
            winner(&probabilities(logits, settings, &counts[slot * vocab..], &masks[slot * mask_len..]), settings)?;
        counts[slot * vocab + token as usize] += u32::from(settings.has_penalties());
        let mut likeliest = Vec::from_iter(0..vocab as u32);
        likeliest.sort_by(|&a, &b| (logits[b as usize] + 0.0).total_cmp(&(logits[a as usize] + 0.0)));
        let reported = [token].into_iter().chain(likeliest).take(COLUMNS.min(1 + settings.alternatives as usize));
        let log_total = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
        for (at, token) in (row * COLUMNS..).zip(reported) {
            want_tokens[at] = token;
            want_log_probs[at] = f64::from(logits[token as usize]) - log_total;
        }
    }
    trial.equal(&tokens.view().to_vec(stream)?, &want_tokens);
    trial.equal(&counted.view().to_vec(stream)?, &counts);
    let got = trial.read(&log_probs)?;
    // With one token every log-probability is zero, to which no error is relative.
    trial.close(&[&got[..], &[1.0]].concat(), &[&want_log_probs[..], &[1.0]].concat(), bound(&[DType::F32]));
    Ok(())
}

/// Pearson's test, over successive draws of one seed and over the first draws of successive seeds.
fn distribution(trial: &mut Trial) -> Result<()> {
    const ROWS: usize = 20_000;
    const VOCAB: usize = 24;
    let stream = trial.stream;
    let (values, logits) = trial.gaussian(DType::F32, &[1, VOCAB], Placement::Padded)?;
    let plain = SampleSettings { temperature: 1.0, ..Default::default() };
    let narrowed = SampleSettings { temperature: 1.5, top_k: 16, top_p: 0.8, min_p: 0.2, ..plain };
    for (base, by_seed) in [(plain, false), (plain, true), (narrowed, false)] {
        trial.context(format!("{base:?}, by seed: {by_seed}"));
        let row = |n| if by_seed { SampleSettings { seed: n, ..base } } else { SampleSettings { draw: n, ..base } };
        let settings = upload(trial, &Vec::from_iter((0..ROWS as u64).map(row)))?;
        let mut tokens = Tensor::zeros(stream, DType::U32, [ROWS, 1])?;
        let mut log_probs = Tensor::zeros(stream, DType::F32, [ROWS, 1])?;
        Sample::new(&settings).run(stream, logits.view().broadcast([ROWS, VOCAB])?, &mut tokens, &mut log_probs)?;
        let tokens = tokens.view().to_vec::<u32>(stream)?;
        let mut chi_squared = 0.0;
        for (token, probability) in (0..).zip(probabilities(&values, &base, &[], &[])) {
            let (seen, expected) =
                (tokens.iter().filter(|&&drawn| drawn == token).count() as f64, probability * ROWS as f64);
            chi_squared += if seen == expected { 0.0 } else { (seen - expected).powi(2) / expected };
        }
        // With 23 degrees of freedom, chance passes this less than once in a million.
        trial.ensure(chi_squared < 72.0, || format!("χ² is {chi_squared}"));
    }
    Ok(())
}

fn failed_rows(trial: &mut Trial) -> Result<()> {
    let (stream, infinity) = (trial.stream, f32::INFINITY);
    let warm = SampleSettings { temperature: 1.0, top_p: 0.9, ..Default::default() };
    let (logits, settings): (Vec<_>, Vec<_>) = [
        ([1.0, f32::NAN, 2.0], SampleSettings::default()),
        ([1.0, infinity, 2.0], warm),
        ([-infinity; 3], warm),
        ([1.0, 2.0, 3.0], SampleSettings { masked: true, ..warm }),
        ([1.0, 2.0, 3.0], SampleSettings { masked: true, slot: 1, ..warm }),
        ([1.0, 2.0, 3.0], SampleSettings { presence_penalty: 1.0, ..warm }),
        // These three are sound.
        ([-infinity, -infinity, 5.0], SampleSettings { top_k: 2, ..warm }),
        ([1.0, 3.0, 2.0], SampleSettings { temperature: 1e-42, ..warm }),
        ([1.0, 3.0, 3.0], SampleSettings::default()),
    ]
    .into_iter()
    .unzip();
    let logits = Tensor::from_slice(stream, logits.as_flattened(), [9, 3])?;
    let (settings, nothing) = (upload(trial, &settings)?, Tensor::zeros(stream, DType::U32, [1, 1])?);
    let mut tokens = Tensor::from_slice(stream, &[7u32; 9], [9, 1])?;
    let mut log_probs = Tensor::zeros(stream, DType::F32, [9, 1])?;
    Sample::new(&settings).masks(&nothing).run(stream, &logits, &mut tokens, &mut log_probs)?;
    trial.equal(&tokens.view().to_vec(stream)?, &[0, 0, 0, 0, 0, 0, 2, 1, 1]);
    let failed = Vec::from_iter(log_probs.view().to_vec::<f32>(stream)?.iter().map(|x| u32::from(x.is_nan())));
    trial.equal(&failed, &[1, 1, 1, 1, 1, 1, 0, 0, 0]);
    Ok(())
}

fn refusals(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let plain = SampleSettings::default();
    for (settings, cause) in [
        (SampleSettings { temperature: f32::NAN, ..plain }, "temperature"),
        (SampleSettings { top_p: 0.0, ..plain }, "top-p"),
        (SampleSettings { min_p: 1.5, ..plain }, "min-p"),
        (SampleSettings { repetition_penalty: 0.0, ..plain }, "repetition"),
        (SampleSettings { frequency_penalty: f32::INFINITY, ..plain }, "frequency"),
    ] {
        trial.refused(settings.to_words(), cause);
    }
    let words = |shape: [usize; 2]| Tensor::zeros(stream, DType::U32, shape);
    let (logits, settings) = (Tensor::zeros(stream, DType::F32, [2, 40])?, upload(trial, &[plain; 2])?);
    let (mut tokens, mut log_probs) = (words([2, 1])?, Tensor::zeros(stream, DType::F32, [2, 1])?);
    let (short, mut short_counts) = (words([2, 1])?, words([2, 39])?);
    trial.refused(Sample::new(&short).run(stream, &logits, &mut tokens, &mut log_probs), "settings is [2, 1]");
    let result = Sample::new(&settings).masks(&short).run(stream, &logits, &mut tokens, &mut log_probs);
    trial.refused(result, "not [slots, 2]");
    let result = Sample::new(&settings).counts(&mut short_counts).run(stream, &logits, &mut tokens, &mut log_probs);
    trial.refused(result, "not [slots, 40]");
    trial.refused(Sample::new(&settings).run(stream, &logits, &mut words([1, 1])?, &mut log_probs), "tokens is [1, 1]");
    Ok(())
}
