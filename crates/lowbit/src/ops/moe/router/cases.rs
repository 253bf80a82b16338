use crate::testing::{Case, Far, Needs, Placement, Trial, bound, far, sweep};
use crate::{DType, Result, Router, Tensor, combine};

pub(crate) fn cases() -> Vec<Case> {
    let mut cases = vec![
        sweep("router", 3, anything),
        Case::new("router/settings", settings),
        Case::new("router/refusals", router_refusals),
        Case::new("router/edge/ties-and-extremes", ties_and_extremes),
        Case::new("router/edge/nan-stays-in-its-row", nan_stays_in_its_row),
        Case::new("router/edge/many-tokens", many_tokens).needs(Needs::Hardware),
        far("router", far_logits),
        Case::new("combine/refusals", combine_refusals),
        Case::new("combine/edge/nan-stays-in-its-row", combined_nan),
        far("combine", far_offsets),
    ];
    for dtype in DType::FLOATS {
        cases.push(Case::new(format!("router/{dtype}"), move |trial| routes(trial, dtype)));
        cases.push(Case::new(format!("combine/{dtype}"), move |trial| sums(trial, dtype)));
    }
    cases
}

/// The ids and the weights of one token, whose logits hold no NaN.
fn route(logits: &[f32], k: usize, renormalize: bool) -> (Vec<u32>, Vec<f64>) {
    let mut ids = Vec::new();
    for _ in 0..k {
        let left = (0..logits.len()).filter(|expert| !ids.contains(expert));
        ids.extend(left.reduce(|best, expert| if logits[expert] > logits[best] { expert } else { best }));
    }
    let share = |expert: usize| (f64::from(logits[expert]) - f64::from(logits[ids[0]])).exp();
    let total: f64 = (0..logits.len()).filter(|expert| !renormalize || ids.contains(expert)).map(share).sum();
    ids.iter().map(|&expert| (expert as u32, share(expert) / total)).unzip()
}

/// Routes `logits` in both forms, and holds every row but those that are `spoiled` against the reference.
fn check_routes(
    trial: &mut Trial,
    (dtype, placement): (DType, Placement),
    [experts, k]: [usize; 2],
    logits: &[f32],
    spoiled: &[usize],
) -> Result<()> {
    let stream = trial.stream;
    let tokens = logits.len() / experts;
    let input = trial.input(dtype, &[tokens, experts], placement, logits)?;
    for (router, renormalize) in [(Router::new(), false), (Router::new().renormalize(), true)] {
        trial.context(format!("{router:?}, {tokens} tokens, {k} of {experts}, {placement:?}"));
        // The ids are every other element.
        let mut ids = Tensor::from_slice(stream, &vec![u32::MAX; 2 * tokens * k], [tokens, k, 2])?;
        let weights = trial.twice((DType::F32, &[tokens, k], placement), |mut weights| {
            router.run(stream, input.view(), ids.view_mut().select(2, 0)?, &mut weights)
        })?;
        let [ids, between] = [0, 1].map(|column| ids.view().select(2, column)?.to_vec::<u32>(stream));
        trial.equal(&between?, &vec![u32::MAX; tokens * k]);

        let mut want = Vec::new();
        for (token, (ids, logits)) in ids?.chunks(k.max(1)).zip(logits.chunks(experts)).enumerate() {
            let (best, shares) = route(logits, k, renormalize);
            want.extend(shares);
            if spoiled.contains(&token) {
                let valid = (0..k).all(|i| (ids[i] as usize) < experts && !ids[..i].contains(&ids[i]));
                trial.ensure(valid, || format!("{ids:?} are not distinct experts"));
            } else {
                trial.equal(ids, &best);
            }
        }
        trial.confined(&weights, &want, k.max(1), |token| spoiled.contains(&token), bound(&[DType::F32]));
    }
    Ok(())
}

fn routes(trial: &mut Trial, dtype: DType) -> Result<()> {
    let shapes = [[0, 8, 2], [2, 8, 0], [3, 1, 1], [5, 32, 8], [1, 128, 8], [3, 70, 70], [2, 257, 6], [2, 1024, 10]];
    for ([tokens, experts, k], placement) in shapes.into_iter().zip(Placement::ALL.into_iter().cycle()) {
        let logits = trial.random.gaussian(tokens * experts, dtype);
        check_routes(trial, (dtype, placement), [experts, k], &logits, &[])?;
    }
    Ok(())
}

/// Every mix of the settings. The last token has a NaN.
fn settings(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    for mix in 0..32 {
        let [sigmoid, biased, renormalize, padded, scaled] = [0, 1, 2, 3, 4].map(|bit| mix >> bit & 1 == 1);
        let [tokens, experts, k] = trial.random.pick(&[[4, 32, 4], [3, 70, 70], [3, 512, 10]]);
        let mut values = trial.random.gaussian(tokens * experts, DType::F32);
        values[tokens * experts - 1] = f32::NAN;
        let logits = Tensor::from_slice(stream, &values, [tokens, experts])?;
        // As large as the scores, so that both decide.
        let bias_size = if sigmoid { 0.25 } else { 1.0 / experts as f32 };
        let biases = Vec::from_iter(trial.random.gaussian(experts, DType::F32).iter().map(|bias| bias * bias_size));
        let bias = trial.input(DType::F32, &[experts], Placement::Odd, &biases)?;
        let (scales, expert_scales) = trial.gaussian(DType::Bf16, &[experts], Placement::Transposed)?;
        let router = Router {
            sigmoid,
            selection_bias: biased.then(|| bias.view()),
            renormalize,
            epsilon: if padded { 0.125 } else { 0.0 },
            scale: if scaled { 2.5 } else { 1.0 },
            expert_scales: scaled.then(|| expert_scales.view()),
        };
        trial.context(format!("{router:?}, {k} of {experts}"));
        let mut ids = Tensor::zeros(stream, DType::U32, [tokens, k])?;
        let out = (DType::F32, &[tokens, k][..], Placement::Plain);
        let weights = trial.twice(out, |weights| router.run(stream, &logits, &mut ids, weights))?;
        let ids = ids.view().to_vec::<u32>(stream)?;

        let mut want = Vec::new();
        for (logits, ids) in values.chunks(experts).zip(ids.chunks(k)).take(tokens - 1) {
            let powers = Vec::from_iter(logits.iter().map(|&logit| f64::from(logit).exp()));
            let whole: f64 = powers.iter().sum();
            let score = |expert: usize| powers[expert] / if sigmoid { 1.0 + powers[expert] } else { whole };
            let key = |expert: usize| score(expert) + if biased { biases[expert].into() } else { 0.0 };
            let mut best = Vec::from_iter(0..experts);
            best.sort_by(|&a, &b| key(b).total_cmp(&key(a)));
            best.truncate(k);
            trial.equal(ids, &Vec::from_iter(best.iter().map(|&expert| expert as u32)));
            let total = best.iter().map(|&expert| score(expert)).sum::<f64>() + f64::from(router.epsilon);
            let factor = |expert: usize| if scaled { 2.5 * f64::from(scales[expert]) } else { 1.0 };
            let divisor = if renormalize { total } else { 1.0 };
            want.extend(best.iter().map(|&expert| score(expert) / divisor * factor(expert)));
        }
        let (sound, spoiled) = weights.split_at(want.len());
        trial.close(sound, &want, bound(&[DType::F32]));
        trial.ensure(spoiled.iter().any(|weight| weight.is_nan()), || format!("a NaN was lost in {spoiled:?}"));
    }
    Ok(())
}

fn anything(trial: &mut Trial) -> Result<()> {
    let random = &mut trial.random;
    let tokens = random.size(300);
    let experts = random.size(1024);
    let dtype = random.pick(&DType::FLOATS);
    let k = random.size(experts.min(32));
    let placement = random.placement();
    let logits = random.gaussian(tokens * experts, dtype);
    check_routes(trial, (dtype, placement), [experts, k], &logits, &[])
}

/// Equal logits, zeros of both signs, logits whose exponentials overflow or vanish, and masked experts.
fn ties_and_extremes(trial: &mut Trial) -> Result<()> {
    let rows: [fn(usize) -> f32; 6] = [
        |_| 1.5,
        |expert| (expert % 67) as f32 / 8.0,
        |expert| if expert % 2 == 0 { -0.0 } else { 0.0 },
        |expert| 1e4 + (expert % 101) as f32,
        |expert| -1e4 - (expert % 101) as f32,
        |expert| if expert % 100 == 99 { 0.0 } else { f32::NEG_INFINITY },
    ];
    let logits = Vec::from_iter(rows.into_iter().flat_map(|row| (0..300).map(row)));
    check_routes(trial, (DType::F32, Placement::Plain), [300, 8], &logits, &[])
}

fn nan_stays_in_its_row(trial: &mut Trial) -> Result<()> {
    let mut logits = trial.random.gaussian(7 * 40, DType::Bf16);
    (logits[79], logits[3 * 40 + 5]) = (f32::NAN, f32::INFINITY);
    logits[5 * 40..6 * 40].fill(-f32::NAN);
    check_routes(trial, (DType::Bf16, Placement::Plain), [40, 4], &logits, &[1, 3, 5])
}

fn many_tokens(trial: &mut Trial) -> Result<()> {
    let logits = trial.random.gaussian((65_536 + 17) * 16, DType::F16);
    check_routes(trial, (DType::F16, Placement::Plain), [16, 8], &logits, &[])?;
    check_sums(trial, [65_536 + 17, 8, 8], [(DType::Bf16, Placement::Plain); 3])
}

fn router_refusals(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let router = Router::new();
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(stream, dtype, shape);
    let run = |logits: &[usize], ids: &[usize], weights: &[usize]| {
        router.run(stream, &zeros(DType::F32, logits)?, &mut zeros(DType::U32, ids)?, &mut zeros(DType::F32, weights)?)
    };
    trial.refused(run(&[8], &[1, 2], &[1, 2]), "not [tokens, experts]");
    trial.refused(run(&[3, 8], &[1, 2], &[1, 2]), "not [3, k]");
    trial.refused(run(&[1, 8], &[1, 2], &[1, 3]), "weights is [1, 3]");
    trial.refused(run(&[1, 8], &[1, 9], &[1, 9]), "9 experts cannot be chosen from 8");
    trial.refused(run(&[1, 1025], &[1, 2], &[1, 2]), "limit of 1024");
    let (logits, mut weights) = (zeros(DType::F32, &[1, 8])?, zeros(DType::F32, &[1, 2])?);
    trial.refused(router.run(stream, &logits, &mut zeros(DType::F32, &[1, 2])?, &mut weights), "ids is f32");
    let mut ids = zeros(DType::U32, &[1, 2])?;
    trial.refused(
        router.selection_bias(&logits).run(stream, &logits, &mut ids, &mut weights),
        "bias is [1, 8], not [8]",
    );
    trial
        .refused(router.expert_scales(&logits).run(stream, &logits, &mut ids, &mut weights), "expert_scales is [1, 8]");
    trial.refused(router.epsilon(-1.0).run(stream, &logits, &mut ids, &mut weights), "epsilon is -1");
    trial.refused(router.scale(f32::NAN).run(stream, &logits, &mut ids, &mut weights), "the scale is NaN");
    trial.refuses_the_host(&[1, 8], |logits| router.run(stream, logits, &mut zeros(DType::U32, &[1, 2])?, &mut weights))
}

fn weighted(outputs: &[f32], weights: &[f32], [tokens, k, n]: [usize; 3]) -> Vec<f64> {
    let term = |slot: usize, column| f64::from(weights[slot]) * f64::from(outputs[slot * n + column]);
    (0..tokens * n).map(|at| (0..k).map(|j| term(at / n * k + j, at % n)).sum()).collect()
}

/// The operands are the outputs, the weights and y.
fn check_sums(trial: &mut Trial, shape: [usize; 3], operands: [(DType, Placement); 3]) -> Result<()> {
    trial.context(format!("{shape:?}, {operands:?}"));
    let stream = trial.stream;
    let [x, w, y] = operands;
    let (x, w) = (trial.gaussian(x.0, &shape, x.1)?, trial.gaussian(w.0, &shape[..2], w.1)?);
    let got =
        trial.twice((y.0, &[shape[0], shape[2]], y.1), |mut y| combine(stream, x.1.view(), w.1.view(), &mut y))?;
    trial.close(&got, &weighted(&x.0, &w.0, shape), bound(&[y.0]));
    Ok(())
}

fn sums(trial: &mut Trial, dtype: DType) -> Result<()> {
    for shape in [[0, 2, 8], [2, 0, 8], [2, 2, 0], [1, 8, 2048], [5, 1, 64], [3, 6, 77], [40, 9, 40]] {
        for placement in Placement::ALL {
            let [w, y] = [(); 2].map(|()| (trial.random.pick(&DType::FLOATS), trial.random.pick(&Placement::ALL)));
            check_sums(trial, shape, [(dtype, placement), w, y])?;
        }
    }
    Ok(())
}

fn combined_nan(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let shape = [5, 3, 16];
    let mut x = trial.random.gaussian(240, DType::F32);
    let mut w = trial.random.gaussian(15, DType::F32);
    (x[48], w[9]) = (f32::NAN, f32::NAN);
    let outputs = Tensor::from_slice(stream, &x, shape)?;
    let weights = Tensor::from_slice(stream, &w, [5, 3])?;
    let y = (DType::F32, &[5, 16][..], Placement::Plain);
    let got = trial.twice(y, |mut y| combine(stream, &outputs, &weights, &mut y))?;
    trial.confined(&got, &weighted(&x, &w, shape), 16, |token| token % 2 == 1, bound(&[DType::F32]));
    Ok(())
}

fn combine_refusals(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let zeros = |shape: &[usize]| Tensor::zeros(stream, DType::F32, shape);
    let (outputs, weights, mut y) = (zeros(&[2, 3, 8])?, zeros(&[2, 3])?, zeros(&[2, 8])?);
    trial.refused(combine(stream, &weights, &weights, &mut y), "not [tokens, k, N]");
    trial.refused(combine(stream, &outputs, &zeros(&[2, 4])?, &mut y), "weights is [2, 4]");
    trial.refused(combine(stream, &outputs, &weights, &mut zeros(&[2, 9])?), "y is [2, 9]");
    trial.refused(combine(stream, &outputs, &Tensor::zeros(stream, DType::U32, [2, 3])?, &mut y), "weights is u32");
    trial.refuses_the_host(&[2, 3], |weights| combine(stream, &outputs, weights, &mut y))
}

fn far_offsets(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let last = trial.random.gaussian(64, DType::Bf16);
    let (x, mut y) = (Far::new(stream, &last)?, Far::new(stream, &[f32::NAN; 32])?);
    combine(stream, x.view()?.reshape([Far::ROWS, 2, 32])?, x.view()?.narrow(1, 0..2)?, y.view_mut()?)?;
    trial.close(&y.last(stream)?, &weighted(&last, &last, [1, 2, 32]), bound(&[DType::Bf16]));
    Ok(())
}

fn far_logits(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    trial.far_as_alone([32, 4], &|logits, weights| {
        Router::new().run(stream, logits, &mut Tensor::zeros(stream, DType::U32, weights.shape())?, weights)
    })
}
