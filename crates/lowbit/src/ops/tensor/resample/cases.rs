use crate::ops::tensor::reduce::cases::reference;
use crate::testing::{Array, Case, Lie, REALS, Trial, far, indices};
use crate::{DType, Pool, Reduce, Result, Tensor, Upsample};

pub(crate) fn cases() -> Vec<Case> {
    vec![
        Case::new("pool/max", |trial| pools(trial, Reduce::Max)),
        Case::new("pool/average", |trial| pools(trial, Reduce::Sum)),
        far("pool", far_pool),
        Case::new("pool/refusals", pool_refusals),
        Case::new("upsample/nearest", |trial| upsamples(trial, &[Upsample::Nearest])),
        Case::new("upsample/bilinear", |trial| upsamples(trial, &[Upsample::Bilinear, Upsample::BilinearAligned])),
        far("upsample", far_upsample),
        Case::new("upsample/refusals", upsample_refusals),
    ]
}

/// A call's type, and its images' dimensions, channels and layout.
#[derive(Clone, Copy, Debug)]
struct Kind {
    dtype: DType,
    dims: usize,
    channels: usize,
    channels_last: bool,
    lie: Lie,
}

/// Small calls in each type, and then large ones in both orders of channels.
fn kinds(trial: &mut Trial, integers: bool) -> Vec<Kind> {
    let types = REALS.into_iter().chain([DType::U8, DType::I64].into_iter().filter(|_| integers));
    let mut kinds =
        Vec::from_iter(types.flat_map(|dtype| [1, 1, 2, 2, 2].map(|dims| (dtype, dims))).map(|(dtype, dims)| Kind {
            dtype,
            dims,
            channels: trial.random.pick(&[0, 1, 1, 2, 2]),
            channels_last: false,
            lie: Lie::Scattered,
        }));
    let large = |channels_last| Kind { dtype: DType::F16, dims: 2, channels: 267, channels_last, lie: Lie::Padded };
    kinds.extend([false, true].map(large));
    kinds
}

impl Kind {
    /// Two images of these sizes: noise with a few values that are not finite, or a blank.
    fn array(self, trial: &mut Trial, channels: usize, sizes: &[usize], filled: bool) -> Result<Array> {
        let shape =
            if self.channels_last { [&[2], sizes, &[channels]].concat() } else { [&[2, channels], sizes].concat() };
        let mut draw = |_| match [f64::NAN, f64::NEG_INFINITY].get(trial.random.below(200)) {
            Some(&value) if !self.dtype.is_integer() => value,
            _ => (trial.random.below(2001) as f64 - 1000.0) / 256.0,
        };
        let values = Vec::from_iter(indices(&shape).filter(|_| filled).map(&mut draw));
        let array = trial.array(self.dtype, &shape, self.lie, &values)?;
        Ok(if self.channels_last { array.with_last_second() } else { array })
    }
}

fn pools(trial: &mut Trial, reduce: Reduce) -> Result<()> {
    for kind in kinds(trial, reduce == Reduce::Max) {
        let mut draw =
            |least: &[usize], range| Vec::from_iter(least.iter().map(|least| least + trial.random.below(range)));
        let (window, stride) = (draw(&vec![1; kind.dims], 4), draw(&vec![1; kind.dims], 3));
        let lens = draw(&window, 5);
        let padding = Vec::from_iter(window.iter().map(|taps| trial.random.below(taps / 2 + 1)));
        trial.context(format!("{kind:?}: {lens:?} by {window:?}, a stride of {stride:?}, a padding of {padding:?}"));
        let places = Vec::from_iter((0..kind.dims).map(|d| (lens[d] + 2 * padding[d] - window[d]) / stride[d] + 1));
        let x = kind.array(trial, kind.channels, &lens, true)?;
        let mut out = kind.array(trial, kind.channels, &places, false)?;
        let pool = if reduce == Reduce::Max { Pool::max(&window) } else { Pool::average(&window) };
        pool.stride(&stride).padding(&padding).run(trial.stream, x.view(), out.view_mut())?;
        let want = Vec::from_iter(indices(out.view().shape()).map(|at| {
            let value = |tap: Vec<usize>| {
                let pixel =
                    |d: usize| (at[2 + d] * stride[d] + tap[d]).checked_sub(padding[d]).filter(|&i| i < lens[d]);
                Some(x.at(&[at[..2].to_vec(), (0..kind.dims).map(pixel).collect::<Option<_>>()?].concat()))
            };
            let area = if reduce == Reduce::Max { 1 } else { window.iter().product() };
            reference(reduce, &Vec::from_iter(indices(&window).filter_map(value))) / area as f64
        }));
        if reduce == Reduce::Max { trial.holds(&out, &want) } else { trial.holds_nearly(&out, &want, 1.0) }?;
    }
    Ok(())
}

/// The pixels that a place of the output mixes, with their weights.
fn mixture(upsample: Upsample, len: usize, places: usize, place: usize) -> Vec<(usize, f64)> {
    let centre = match upsample {
        Upsample::Nearest => (place as f32 * (len as f32 / places as f32)).floor().into(),
        Upsample::Bilinear => (place as f64 + 0.5) * len as f64 / places as f64 - 0.5,
        Upsample::BilinearAligned => (place * (len - 1)) as f64 / (places - 1).max(1) as f64,
    };
    let weight = |pixel: usize| (pixel, 1.0 - (pixel as f64 - centre.clamp(0.0, len as f64 - 1.0)).abs());
    (0..len).map(weight).filter(|&(_, weight)| weight > 0.0).collect()
}

fn upsamples(trial: &mut Trial, modes: &[Upsample]) -> Result<()> {
    for (round, kind) in kinds(trial, modes.len() == 1).into_iter().enumerate() {
        let upsample = trial.random.pick(modes);
        let joins = round % 2 == 0 || kind.channels_last;
        let lens = Vec::from_iter((0..kind.dims).map(|_| 1 + trial.random.below(6)));
        let places = Vec::from_iter(lens.iter().map(|len| if joins { 2 * len } else { 1 + trial.random.below(12) }));
        trial.context(format!("{upsample:?} {kind:?}: {lens:?} to {places:?}"));
        let more = if joins { kind.channels / 9 + 1 } else { 0 };
        let x = kind.array(trial, kind.channels, &lens, true)?;
        let skip = kind.array(trial, more, &places, true)?;
        let mut out = kind.array(trial, kind.channels + more, &places, false)?;
        match joins {
            true => upsample.run_with_concat(trial.stream, x.view(), skip.view(), out.view_mut())?,
            false => upsample.run(trial.stream, x.view(), out.view_mut())?,
        }
        let want = Vec::from_iter(indices(out.view().shape()).map(|mut at| {
            if at[1] >= kind.channels {
                at[1] -= kind.channels;
                return skip.at(&at);
            }
            let mixtures = Vec::from_iter((0..kind.dims).map(|d| mixture(upsample, lens[d], places[d], at[2 + d])));
            let counts = Vec::from_iter(mixtures.iter().map(Vec::len));
            let terms = indices(&counts).map(|picks| {
                let (pixel, weights): (Vec<_>, Vec<_>) = mixtures.iter().zip(picks).map(|(of, pick)| of[pick]).unzip();
                x.at(&[&at[..2], &pixel].concat()) * weights.iter().product::<f64>()
            });
            terms.sum()
        }));
        if upsample == Upsample::Nearest { trial.holds(&out, &want) } else { trial.holds_nearly(&out, &want, 1.0) }?;
    }
    Ok(())
}

fn pool_refusals(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(stream, dtype, shape);
    let (x, mut out) = (zeros(DType::I32, &[1, 2, 4, 4])?, zeros(DType::I32, &[1, 2, 2, 2])?);
    for (pool, cause) in [
        (Pool::max([0]), "the window is [0]"),
        (Pool::max([]), "the window has 0 numbers"),
        (Pool::max([5]), "a window of 5 is longer"),
        (Pool::max([2]).padding([2]), "over half the window"),
        (Pool::max([2]).stride([2, 1]), "out has a length of 2, not 3"),
        (Pool::average([2]), "the result is a float"),
    ] {
        trial.refused(pool.run(stream, &x, &mut out), cause);
    }
    trial.refused(Pool::max([2]).run(stream, &zeros(DType::I32, &[4])?, &mut out), "x has 1 dimensions");
    trial.refuses_the_host(&[1, 2, 4, 4], |x| Pool::max([2]).run(stream, x, &mut out))
}

fn upsample_refusals(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let nearest = Upsample::Nearest;
    let zeros = |shape: &[usize]| Tensor::zeros(stream, DType::F32, shape);
    let (x, mut out) = (zeros(&[1, 2, 2, 2])?, zeros(&[1, 3, 4, 4])?);
    trial.refused(nearest.run(stream, &x, &mut out), "out has 3 channels, not 2");
    trial.refused(nearest.run(stream, &zeros(&[1, 3, 0, 2])?, &mut out), "does not resize");
    trial.refused(nearest.run(stream, &zeros(&[1, 3, 2])?, &mut out), "but x has 3 dimensions");
    trial.refused(nearest.run_with_concat(stream, &x, &x, &mut out), "skip is [1, 2, 2, 2]");
    trial.refused(nearest.run_with_concat(stream, &x, &zeros(&[2, 1, 4, 4])?, &mut out), "skip is [2, 1, 4, 4]");
    trial.refuses_the_host(&[1, 3, 2, 2], |x| nearest.run(stream, x, &mut out))
}

fn far_pool(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    trial.far_as_alone([16, 8], &|x, out| {
        let images = x.shape()[0];
        Pool::max([2]).run(stream, x.reshape([images, 2, 8])?, out.reshape([images, 2, 4])?)
    })
}

fn far_upsample(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    trial.far_as_alone([8, 16], &|x, out| {
        let images = x.shape()[0];
        Upsample::Bilinear.run(stream, x.reshape([images, 2, 4])?, out.reshape([images, 2, 8])?)
    })
}
