use crate::testing::{Array, Case, Lie, Needs, Trial, held};
use crate::{Adam, DType, LossScale, Parameter, Result, Sgd, SquaredError, Tensor, View, ViewMut, cast_all};
use DType::{Bf16, F16, F32};

pub(crate) fn cases() -> Vec<Case> {
    vec![
        Case::new("optim/sgd", sgd),
        Case::new("optim/adam", adam),
        Case::new("optim/cast-all", casts),
        Case::new("optim/loss-scale", loss_scale),
        Case::new("optim/squared-error", squared_error),
        Case::new("optim/refusals", refusals),
        Case::new("optim/edge/replayed-steps", replayed_steps).needs(Needs::Gpu),
    ]
}

/// Empty, short, ragged and longer than a block.
const SHAPES: [&[usize]; 5] = [&[0, 3], &[], &[7, 3], &[9001], &[64, 32]];

fn noise<const N: usize>(trial: &mut Trial, types: [DType; N], shape: &[usize]) -> Result<Vec<Array>> {
    types.into_iter().map(|dtype| trial.noise(dtype, shape, Lie::Plain, 1.0)).collect()
}

fn sgd(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let kinds = [[F16, F32, F32, F16], [Bf16; 4]];
    let factor = Tensor::from_slice(stream, &[0.5f32], [1])?;
    for momentum in [0.9, 0.0] {
        let lists = SHAPES.iter().flat_map(|shape| kinds.map(|types| noise(trial, types, shape)));
        let mut lists = lists.collect::<Result<Vec<_>>>()?;
        let parameters = lists.iter_mut().map(|list| {
            let [g, w, v, copy] = &mut list[..] else { unreachable!() };
            let parameter = Parameter::new(g.view(), w.view_mut());
            if momentum == 0.0 { parameter } else { parameter.velocity(v.view_mut()).copy_to(copy.view_mut()) }
        });
        Sgd::new(0.4).momentum(momentum).weight_decay(0.1).rate_factor(&factor).run(stream, parameters)?;
        for list in &lists {
            let [g, w, v, copy] = &list[..] else { unreachable!() };
            trial.context(format!("{:?} with a momentum of {momentum}", w.view()));
            let each = 0..w.values.len();
            let velocity = Vec::from_iter(each.map(|i| momentum * v.values[i] + g.values[i] + 0.1 * w.values[i]));
            trial.holds_nearly(w, &Vec::from_iter(w.values.iter().zip(&velocity).map(|(w, v)| w - 0.2 * v)), 1.0)?;
            if momentum != 0.0 {
                let weights = trial.contents(w)?;
                trial.holds_nearly(v, &velocity, 1.0)?;
                trial.holds(copy, &weights)?;
            }
        }
    }
    Ok(())
}

/// A weight and its moments after the step with this number, at a rate of 0.05.
fn adam_step([w, m, v]: [f64; 3], g: f64, step: i32, [b1, b2]: [f64; 2], [decay, shrinkage]: [f64; 2]) -> [f64; 3] {
    let g = g + decay * w;
    let m = b1 * m + (1.0 - b1) * g;
    let v = b2 * v + (1.0 - b2) * g * g;
    let mean = m / (1.0 - b1.powi(step));
    let square = v / (1.0 - b2.powi(step));
    [w * (1.0 - 0.05 * shrinkage) - 0.05 * mean / (square.sqrt() + 1e-3), m, v]
}

fn adam(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    for (betas, decays, start) in
        [([0.9, 0.999], [0.1, 0.0], 0), ([0.0, 0.95], [0.0, 0.2], 0), ([0.8, 0.9999], [0.0; 2], 5000)]
    {
        let adam = Adam::new(0.05).betas(betas[0], betas[1]).epsilon(1e-3);
        let adam = adam.weight_decay(decays[0]).decoupled_weight_decay(decays[1]);
        let mut lists = Vec::new();
        let mut steps = Tensor::from_slice(stream, &[start as u32], [])?;
        for shape in SHAPES {
            let mut list = noise(trial, [F16, F32, Bf16], shape)?;
            let zeros = vec![0.0; list[0].values.len()];
            list.extend([trial.array(F32, shape, Lie::Plain, &zeros)?, trial.array(F32, shape, Lie::Plain, &zeros)?]);
            lists.push(list);
        }
        for skip in [0u32, 7, 0, 0] {
            let parameters = lists.iter_mut().map(|list| {
                let [g, w, copy, m, v] = &mut list[..] else { unreachable!() };
                Parameter::new(g.view(), w.view_mut()).moments(m.view_mut(), v.view_mut()).copy_to(copy.view_mut())
            });
            adam.skip_if(&Tensor::from_slice(stream, &[skip], [])?).run(stream, parameters, &mut steps)?;
        }
        trial.equal(&steps.view().to_vec(stream)?, &[start as u32 + 3]);
        for list in &lists {
            let [g, w, copy, m, v] = &list[..] else { unreachable!() };
            trial.context(format!("{:?} with betas of {betas:?}", w.view()));
            let after =
                |(&w, &g)| (1..=3).fold([w, 0.0, 0.0], |state, n| adam_step(state, g, start + n, betas, decays));
            let want = Vec::from_iter(w.values.iter().zip(&g.values).map(after));
            for (index, (array, floor)) in [(w, 4.0), (m, 0.1), (v, 1e-2)].into_iter().enumerate() {
                trial.holds_nearly(array, &Vec::from_iter(want.iter().map(|state| state[index])), floor)?;
            }
            let weights = trial.contents(w)?;
            trial.holds(copy, &weights)?;
        }
    }
    Ok(())
}

/// More tensors than one launch takes, some of them misaligned or transposed.
fn casts(trial: &mut Trial) -> Result<()> {
    let mut pairs = Vec::new();
    for index in 0..150 {
        let len = trial.random.below(if index % 20 == 0 { 9000 } else { 40 });
        let to = if index % 5 == 0 { Bf16 } else { F16 };
        pairs.push((
            trial.noise(F32, &[len + 1, 1], Lie::Plain, 1.0)?,
            trial.blank(to, &[len + 1, 1], Lie::Plain)?,
            index % 2,
        ));
    }
    let views = pairs.iter_mut().map(|(from, to, skipped)| {
        let range = *skipped..from.values.len();
        Ok((from.view().narrow(0, range.clone())?.transpose(0, 1)?, to.view_mut().narrow(0, range)?.transpose(0, 1)?))
    });
    cast_all(trial.stream, views.collect::<Result<Vec<_>>>()?)?;
    pairs.iter_mut().try_for_each(|(from, to, skipped)| {
        from.values[..*skipped].fill(f64::NAN);
        trial.holds(to, &from.values)
    })
}

fn loss_scale(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let mut scale = LossScale::new(stream, 1.0, 2)?;
    // A value among the gradients, whether it overflows, and the scale that follows. At 0.5, 40,000 outgrows f16.
    let rounds =
        [(1.0, 0, 1.0), (f64::NAN, 1, 0.5), (4e4, 1, 0.25), (1.0, 0, 0.25), (1.0, 0, 0.5), (-f64::INFINITY, 1, 0.25)];
    let mut divisor = 1.0;
    for (value, overflow, next) in rounds {
        trial.context(format!("a gradient of {value} at a scale of {divisor}"));
        let from = trial.noise(F16, &[5000], Lie::Plain, 1.0)?;
        let mut to = trial.blank(F32, &[5000], Lie::Plain)?;
        let mut own = trial.array(F16, &[3], Lie::Plain, &[3.0, -2.0, value])?;
        scale.unscale_in_place(stream, [own.view_mut()])?;
        scale.unscale(stream, [(from.view(), to.view_mut())])?;
        trial.holds(&to, &Vec::from_iter(from.values.iter().map(|value| value / divisor)))?;
        trial.holds(&own, &[3.0 / divisor, -2.0 / divisor, value / divisor])?;
        trial.equal(&scale.overflow().to_vec(stream)?, &[overflow]);
        scale.update(stream)?;
        trial.identical(&scale.scale().to_vec(stream)?, &[next as f32]);
        divisor = next;
    }
    for (limit, value) in [(f32::MAX, 1.0), (f32::MIN_POSITIVE, f32::NAN)] {
        let mut scale = LossScale::new(stream, limit, 1)?;
        scale.unscale_in_place(stream, [Tensor::from_slice(stream, &[value], [])?.view_mut()])?;
        scale.update(stream)?;
        trial.identical(&scale.scale().to_vec(stream)?, &[limit]);
    }
    Ok(())
}

fn squared_error(trial: &mut Trial) -> Result<()> {
    let scale = Tensor::from_slice(trial.stream, &[1024f32], [])?;
    for (shape, lie) in [(&[][..], Lie::Plain), (&[5, 3, 7], Lie::Scattered), (&[9, 4003], Lie::Padded)] {
        trial.context(format!("{shape:?}"));
        let prediction = trial.noise(F16, shape, lie, 1.0)?;
        let target = trial.noise(F32, shape, lie, 1.0)?;
        let mut loss = trial.blank(F32, &[1], Lie::Plain)?;
        let mut gradient = trial.blank(F16, shape, lie)?;
        let outputs = (loss.view_mut(), gradient.view_mut());
        SquaredError::new().scale(&scale).run(trial.stream, prediction.view(), target.view(), outputs)?;
        let errors = Vec::from_iter(prediction.values.iter().zip(&target.values).map(|(p, t)| held(F32, p - t)));
        let count = errors.len() as f64;
        trial.holds_nearly(&loss, &[errors.iter().map(|error| error * error).sum::<f64>() / count], 0.0)?;
        trial.holds_nearly(&gradient, &Vec::from_iter(errors.iter().map(|error| 2048.0 * error / count)), 1e-4)?;
    }
    Ok(())
}

/// A count that the host kept would be frozen in the graph.
fn replayed_steps(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let gradient = trial.noise(F16, &[100], Lie::Plain, 1.0)?;
    let zeros = || Tensor::zeros(stream, F32, [100]);
    let fresh = || -> Result<_> { Ok([zeros()?, zeros()?, zeros()?, Tensor::zeros(stream, DType::U32, [])?]) };
    let step = |[w, m, v, steps]: &mut [Tensor; 4]| {
        Adam::new(0.1).run(stream, [Parameter::new(gradient.view(), w).moments(m, v)], steps)
    };
    let (mut direct, mut replayed) = (fresh()?, fresh()?);
    let graph = stream.capture(|| step(&mut replayed))?;
    (0..10).try_for_each(|_| step(&mut direct).and_then(|()| stream.replay(&graph)))?;
    trial.identical(&replayed[0].view().to_vec(stream)?, &direct[0].view().to_vec(stream)?);
    trial.equal(&replayed[3].view().to_vec(stream)?, &[10]);
    Ok(())
}

fn refusals(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(stream, dtype, shape);
    let g = zeros(F32, &[3, 3])?;
    let mut steps = zeros(DType::U32, &[])?;
    let mut w = trial.blank(F32, &[3, 3], Lie::Plain)?;
    let (mut m, mut v) = (zeros(F32, &[3, 3])?, zeros(F16, &[3, 3])?);
    let descend = |sgd: Sgd, g: View, w: ViewMut| sgd.run(stream, [Parameter::new(g, w)]);
    trial.refused(descend(Sgd::new(f64::NAN), g.view(), m.view_mut()), "the rate is NaN");
    trial.refused(descend(Sgd::new(0.1).momentum(0.9), g.view(), m.view_mut()), "entry 0 has no velocity");
    trial.refused(descend(Sgd::new(0.1).skip_if(&g), g.view(), m.view_mut()), "the flag is f32, not u32");
    trial.refused(descend(Sgd::new(0.1).rate_factor(&g), g.view(), m.view_mut()), "not one element");
    trial.refused(descend(Sgd::new(0.1), g.view().transpose(0, 1)?, m.view_mut()), "different orders");
    trial.refused(descend(Sgd::new(0.1), g.view().select(1, 0)?, m.view_mut().select(1, 0)?), "have gaps");
    trial.refused(
        cast_all(stream, [(g.view(), w.view_mut()), (g.view().select(0, 0)?, m.view_mut())]),
        "entry 1 has both",
    );
    trial.holds(&w, &[f64::NAN; 9])?;
    trial.refused(Adam::new(0.1).run(stream, [Parameter::new(&g, &mut m)], &mut steps), "no moments");
    let narrow = Parameter::new(&g, w.view_mut()).moments(&mut m, &mut v);
    trial.refused(Adam::new(0.1).run(stream, [narrow], &mut steps), "not all f32");
    trial.refused(Adam::new(0.1).betas(0.9, 1.0).run(stream, [], &mut steps), "the betas");
    trial.refused(LossScale::new(stream, 0.0, 1), "the scale is 0");
    trial.refused(SquaredError::new().run(stream, &g, &g, (&mut m, &mut v)), "the loss is [3, 3]");
    trial.refuses_the_host(&[3, 3], |g| descend(Sgd::new(0.1), g.view(), m.view_mut()))
}
