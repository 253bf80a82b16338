use DType::{Bf16, F16, F32};

use crate::testing::{Case, Lie, Needs, REALS, Random, Trial, far, indices, sweep};
use crate::{Conv, DType, Result, Tensor};

pub(crate) fn cases() -> Vec<Case> {
    let mut cases = vec![
        Case::new("conv/layers", layers),
        sweep("conv", 3, anything),
        far("conv", far_offsets),
        Case::new("conv/refusals", refusals),
        Case::new("conv/large", large).needs(Needs::Hardware),
    ];
    for (dtype, (name, transposed)) in
        REALS.into_iter().zip([("plain", false), ("transposed", true)].into_iter().cycle())
    {
        cases.push(Case::new(format!("conv/{name}/{dtype}"), move |trial| random(trial, dtype, transposed)));
    }
    cases
}

/// One dimension of an image.
#[derive(Clone, Copy, Debug)]
struct Side {
    len: usize,
    taps: usize,
    stride: usize,
    padding: usize,
    dilation: usize,
    /// Of a transposed convolution's output.
    extra: usize,
}

#[derive(Clone, Debug)]
struct Call {
    dtype: DType,
    /// The images, and a group's channels in and out.
    sizes: [usize; 3],
    groups: usize,
    sides: Vec<Side>,
    transposed: bool,
    fused: bool,
    lie: Lie,
    channels_last: bool,
}

impl Side {
    /// One that has an output.
    fn any(random: &mut Random, longest: usize, transposed: bool) -> Self {
        loop {
            let [len, taps, stride, padding, dilation] = [longest, 4, 4, 4, 3].map(|most| 1 + random.below(most));
            let extra = random.below(stride.max(dilation));
            let side = Self { len, taps, stride, padding: padding - 1, dilation, extra };
            if side.places(transposed) > 0 {
                return side;
            }
        }
    }

    fn places(&self, transposed: bool) -> isize {
        let [len, stride, padding, reach] =
            [self.len, self.stride, self.padding, (self.taps - 1) * self.dilation + 1].map(|size| size as isize);
        match transposed {
            true => (len - 1) * stride + reach - 2 * padding + self.extra as isize,
            false => (len + 2 * padding - reach).div_euclid(stride) + 1,
        }
    }

    /// Each pixel of the input, tap and place of the output that meet.
    fn meetings(&self, transposed: bool) -> Vec<[usize; 3]> {
        let places = self.places(transposed) as usize;
        let all = indices(&[self.len, self.taps, places]).map(|at| [at[0], at[1], at[2]]).collect::<Vec<_>>();
        let meets = |&[pixel, tap, place]: &[usize; 3]| {
            let (coarse, fine) = if transposed { (pixel, place) } else { (place, pixel) };
            coarse * self.stride + tap * self.dilation == fine + self.padding
        };
        all.into_iter().filter(meets).collect()
    }
}

impl Call {
    fn square(dtype: DType, sizes: [usize; 3], len: usize, taps: usize) -> Self {
        let sides = vec![Side { len, taps, stride: 1, padding: taps / 2, dilation: 1, extra: 0 }; 2];
        Self { dtype, sizes, groups: 1, sides, transposed: false, fused: true, lie: Lie::Plain, channels_last: false }
    }

    fn check(&self, trial: &mut Trial) -> Result<()> {
        trial.context(format!("{self:?}"));
        let Self { dtype, sizes: [images, from, to], groups, transposed, lie, .. } = *self;
        let each = |of: &dyn Fn(&Side) -> usize| Vec::from_iter(self.sides.iter().map(of));
        let mut array = |first: [usize; 2], rest: Vec<usize>, deviation: Option<f64>| {
            let shape = [&first[..], &rest].concat();
            let shape = if self.channels_last { [&shape[..1], &shape[2..], &shape[1..2]].concat() } else { shape };
            let array = match deviation {
                Some(deviation) => trial.noise(dtype, &shape, lie, deviation),
                None => trial.blank(dtype, &shape, lie),
            };
            array.map(|array| if self.channels_last { array.with_last_second() } else { array })
        };
        let lens = each(&|s| s.len);
        let taps = each(&|s| s.taps);
        let places = each(&|s| s.places(transposed) as usize);
        let x = array([images, groups * from], lens.clone(), Some(1.0))?;
        let weight =
            array(if transposed { [groups * from, to] } else { [groups * to, from] }, taps.clone(), Some(1.0))?;
        let mut out = array([images, groups * to], places.clone(), None)?;
        let bias = trial.noise(F32, &[groups * to], lie, 2.0)?;
        let conv =
            Conv::new().stride(each(&|s| s.stride)).padding(each(&|s| s.padding)).dilation(each(&|s| s.dilation));
        let conv = if transposed { conv.transposed() } else { conv }.groups(groups);
        let conv = if self.fused { conv.bias(bias.view()).relu() } else { conv };
        conv.run(trial.stream, x.view(), weight.view(), out.view_mut())?;
        if trial.random.hollow {
            return Ok(());
        }

        let mut meetings = vec![[0; 3]];
        for (dim, side) in self.sides.iter().enumerate() {
            let sizes = [lens[dim], taps[dim], places[dim]];
            let own = side.meetings(transposed);
            let join = |outer: &[usize; 3]| {
                Vec::from_iter(own.iter().map(|inner| [0, 1, 2].map(|i| outer[i] * sizes[i] + inner[i])))
            };
            meetings = meetings.iter().flat_map(join).collect();
        }
        let [pixels, taps, places] = [lens, taps, places].map(|sizes| sizes.iter().product::<usize>());
        let mut want = vec![0.0; images * groups * to * places];
        for at in indices(&[images, groups, to, from]) {
            let (image, input, output) = (at[0], at[1] * from + at[3], at[1] * to + at[2]);
            let filter = &weight.values[taps * if transposed { input * to + at[2] } else { output * from + at[3] }..];
            let x = &x.values[(image * groups * from + input) * pixels..];
            let want = &mut want[(image * groups * to + output) * places..];
            meetings.iter().for_each(|&[pixel, tap, place]| want[place] += x[pixel] * filter[tap]);
        }
        for (index, sum) in want.iter_mut().enumerate().filter(|_| self.fused) {
            *sum = (*sum + bias.values[index / places % (groups * to)]).max(0.0);
        }
        trial.holds_sums(&out, &want, taps * from)
    }
}

fn anything(trial: &mut Trial) -> Result<()> {
    let random = &mut trial.random;
    let [transposed, fused, channels_last, flat] = [(); 4].map(|()| random.below(2) == 0);
    let sides = Vec::from_iter((0..if flat { 1 } else { 2 }).map(|_| Side::any(random, 24, transposed)));
    let [from, to] = [(); 2].map(|()| random.size(80).next_multiple_of(random.pick(&[1, 8])));
    let dtype = random.pick(&REALS);
    let sizes = [random.size(3), from, to];
    let groups = random.size(3);
    Call { dtype, sizes, groups, sides, transposed, fused, lie: random.pick(&Lie::ALL), channels_last }.check(trial)
}

fn random(trial: &mut Trial, dtype: DType, transposed: bool) -> Result<()> {
    for round in 0..24 {
        let random = &mut trial.random;
        let sides = Vec::from_iter((0..1 + round % 2).map(|_| Side::any(random, 9, transposed)));
        let sizes = [random.pick(&[0, 1, 1, 2, 2, 3]), random.pick(&[1, 3, 9, 19]), random.pick(&[1, 2, 7, 10])];
        let groups = 1 + random.below(3);
        let lie = random.pick(&Lie::ALL);
        let channels_last = random.below(2) == 0;
        Call { dtype, sizes, groups, sides, transposed, fused: round % 3 == 0, lie, channels_last }.check(trial)?;
    }
    Ok(())
}

/// Shapes from real networks, which fill whole tiles, in both orders of channels.
fn layers(trial: &mut Trial) -> Result<()> {
    let doubling = vec![Side { len: 7, taps: 4, stride: 2, padding: 1, dilation: 1, extra: 0 }; 2];
    let calls = [
        Call::square(Bf16, [2, 24, 136], 13, 3),
        Call { groups: 40, ..Call::square(F16, [1, 1, 1], 17, 3) },
        Call { transposed: true, sides: doubling, ..Call::square(F32, [1, 16, 24], 0, 0) },
    ];
    calls.into_iter().try_for_each(|call| {
        call.check(trial)?;
        Call { channels_last: true, ..call }.check(trial)
    })
}

/// Enough pixels for the largest tiles, whose edges they do not meet.
fn large(trial: &mut Trial) -> Result<()> {
    let side =
        |[len, taps, stride, padding, dilation]: [usize; 5]| Side { len, taps, stride, padding, dilation, extra: 0 };
    let last = |dtype, sizes, sides| Call { channels_last: true, sides, ..Call::square(dtype, sizes, 0, 0) };
    let calls = [
        Call::square(Bf16, [8, 64, 136], 28, 3),
        last(Bf16, [12, 72, 136], vec![side([29, 3, 1, 1, 1]); 2]),
        Call { groups: 3, ..last(F16, [9, 24, 40], vec![side([61, 3, 2, 2, 2]), side([27, 2, 1, 0, 3])]) },
        Call { transposed: true, ..last(Bf16, [20, 8, 72], vec![side([30, 4, 2, 1, 1]); 2]) },
        Call { fused: false, ..last(F16, [5, 8, 64], vec![side([4001, 1, 1, 0, 1])]) },
    ];
    calls.iter().try_for_each(|call| call.check(trial))
}

fn refusals(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let zeros = |shape: &[usize]| Tensor::zeros(stream, F32, shape);
    let x = zeros(&[1, 2, 5, 5])?;
    let weight = zeros(&[2, 2, 3, 3])?;
    let mut out = zeros(&[1, 2, 3, 3])?;
    for (conv, cause) in [
        (Conv::new().stride([0]), "the stride is [0]"),
        (Conv::new().stride([1, 1, 1]), "the stride has 3 numbers"),
        (Conv::new().padding([usize::MAX]), "the padding is"),
        (Conv::new().padding([0, 1]), "out has a length of 3, not 5"),
        (Conv::new().dilation([3]), "a window of 7 is longer"),
        (Conv::new().groups(0), "0 groups"),
        (Conv::new().groups(2), "in 2 groups do not give"),
        (Conv::new().transposed(), "not in 7..8"),
        (Conv::new().bias(&x), "the bias is [1, 2, 5, 5], not [2]"),
    ] {
        trial.refused(conv.run(stream, &x, &weight, &mut out), cause);
    }
    trial.refused(Conv::new().run(stream, &x, &zeros(&[2, 2, 3])?, &mut out), "the weight is [2, 2, 3]");
    trial.refused(Conv::new().run(stream, &x, &zeros(&[2, 2, 0, 3])?, &mut out), "is empty");
    trial.refuses_the_host(&[2, 2, 3, 3], |weight| Conv::new().run(stream, &x, weight, &mut out))
}

fn far_offsets(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let weight = trial.noise(Bf16, &[8, 8, 3], Lie::Plain, 1.0)?;
    trial.far_as_alone([32, 16], &|x, out| {
        let images = x.shape()[0];
        Conv::new().run(stream, x.reshape([images, 8, 4])?, weight.view(), out.reshape([images, 8, 2])?)
    })
}
