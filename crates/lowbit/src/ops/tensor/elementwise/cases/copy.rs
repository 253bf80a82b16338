use super::{SPECIAL, with_both_signs};
use crate::testing::{Case, Lie, NUMBERS, Trial, indices, sweep};
use crate::{DType, Result, Tensor, concat, copy, f16, fill};

pub(super) fn cases() -> Vec<Case> {
    vec![
        Case::new("unary/cast", casts),
        Case::new("unary/cast/long", long_casts),
        Case::new("unary/copy/rank-8", deepest),
        Case::new("unary/copy/transposed", transposed),
        sweep("unary/copy", 10, anything),
        Case::new("unary/fill", fills),
        Case::new("unary/concat", concats),
    ]
}

fn casts(trial: &mut Trial) -> Result<()> {
    let values = with_both_signs(&[&SPECIAL[..], &[0.1, 255.9, 448.0, 500.0, 40_000.7, 65_520.0, 3e9, 1e12]].concat());
    for (from, to) in NUMBERS.into_iter().flat_map(|from| NUMBERS.map(|to| (from, to))) {
        trial.context(format!("{from} to {to}"));
        let x = trial.array(from, &[4, 2, 5], Lie::Scattered, &values)?;
        let mut out = trial.blank(to, &[4, 2, 5], Lie::Scattered)?;
        copy(trial.stream, x.view(), out.view_mut())?;
        trial.holds(&out, &x.values)?;
    }
    Ok(())
}

/// Each type is read and written once by a kernel that knows it.
fn long_casts(trial: &mut Trial) -> Result<()> {
    for (from, to) in NUMBERS.into_iter().zip(NUMBERS.into_iter().cycle().skip(3)) {
        trial.context(format!("{from} to {to}"));
        let x = trial.noise(from, &[3, 701], Lie::Padded, 50.0)?;
        let mut out = trial.blank(to, &[3, 701], Lie::Padded)?;
        copy(trial.stream, x.view(), out.view_mut())?;
        trial.holds(&out, &x.values)?;
    }
    Ok(())
}

fn deepest(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let shape = [2, 3, 2, 2, 3, 2, 2, 3];
    let order = [6, 4, 2, 0, 7, 5, 3, 1];
    let x = trial.noise(DType::I32, &[shape.iter().product()], Lie::Plain, 1e6)?;
    let mut out = Tensor::zeros(stream, DType::I32, order.map(|dim| shape[dim]))?;
    copy(stream, x.view().reshape(shape)?.permute(order)?, &mut out)?;
    let source = |index: Vec<usize>| {
        (0..8).fold(0, |flat, dim| flat * shape[dim] + index[order.iter().position(|&d| d == dim).expect("listed")])
    };
    let want = Vec::from_iter(indices(out.shape()).map(|index| x.values[source(index)] as i32));
    trial.ensure(out.view().to_vec::<i32>(stream)? == want, || "the elements differ".into());
    Ok(())
}

/// Whole and ragged tiles, in aligned rows and in others.
fn transposed(trial: &mut Trial) -> Result<()> {
    for ([from, to], lie) in [[DType::Bf16; 2], [DType::F64, DType::Fp8]]
        .into_iter()
        .flat_map(|types| [(types, Lie::Plain), (types, Lie::Padded)])
    {
        trial.context(format!("{from} to {to}, {lie:?}"));
        let x = trial.noise(from, &[2, 3, 131, 77], lie, 9.0)?.with_last_second();
        let mut out = trial.blank(to, &[2, 77, 3, 131], lie)?;
        copy(trial.stream, x.view(), out.view_mut())?;
        trial.holds(&out, &x.values)?;
    }
    Ok(())
}

fn anything(trial: &mut Trial) -> Result<()> {
    let rank = 2 + trial.random.below(3);
    let from = trial.random.pick(&NUMBERS);
    let other = trial.random.pick(&NUMBERS);
    let shape = trial.any_shape(rank, 2);
    let to = trial.random.pick(&[from, other]);
    let lies = [(); 2].map(|()| trial.random.pick(&Lie::ALL));
    let x = trial.noise(from, &shape, lies[0], 50.0)?;
    let x = if trial.random.below(2) == 0 { x.with_last_second() } else { x };
    trial.context(format!("{:?} with strides {:?} to {to}, {:?}", x.view(), x.view().strides(), lies[1]));
    let mut out = trial.blank(to, x.view().shape(), lies[1])?;
    copy(trial.stream, x.view(), out.view_mut())?;
    trial.holds(&out, &x.values)
}

fn fills(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    for dtype in NUMBERS {
        let shape = if dtype == DType::F16 { vec![3, 1001] } else { trial.small_shape() };
        trial.context(format!("{dtype} {shape:?}"));
        let mut out = trial.blank(dtype, &shape, Lie::Padded)?;
        let count = shape.iter().product();
        fill(stream, 16_777_217.3, out.view_mut())?;
        trial.holds(&out, &vec![16_777_217.3; count])?;
        fill(stream, -3i16, out.view_mut())?;
        trial.holds(&out, &vec![-3.0; count])?;
        fill(stream, f16::NAN, out.view_mut())?;
        trial.holds(&out, &vec![f64::NAN; count])?;
    }
    let mut exact = Tensor::zeros(stream, DType::I64, [2])?;
    fill(stream, i64::MAX - 1, &mut exact)?;
    trial.ensure(exact.view().to_vec::<i64>(stream)? == [i64::MAX - 1; 2], || "an i64 lost its low bits".into());
    Ok(())
}

fn concats(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let shape = [5, 5, 5];
    for dim in 0..3 {
        let mut part =
            |dtype, len| trial.noise(dtype, &[0, 1, 2].map(|d| if d == dim { len } else { 5 }), Lie::Scattered, 9.0);
        let parts = [part(DType::F32, 2)?, part(DType::F32, 0)?, part(DType::I16, 3)?];
        let views = parts.each_ref().map(|part| part.view());
        let mut out = trial.blank(DType::F32, &shape, Lie::Scattered)?;
        trial.refused(concat(stream, &views[..2], dim, out.view_mut()), "the parts add up to 2");
        trial.refused(concat(stream, &views, (dim + 1) % 3, out.view_mut()), "a part is");
        trial.refused(concat(stream, &views, 3, out.view_mut()), "no dimension 3");
        trial.holds(&out, &[f64::NAN; 125])?;
        concat(stream, &views, dim, out.view_mut())?;
        let want = indices(&shape).map(|mut index| match index[dim].checked_sub(2) {
            None => parts[0].at(&index),
            Some(later) => {
                index[dim] = later;
                parts[2].at(&index)
            }
        });
        trial.holds(&out, &Vec::from_iter(want))?;
    }
    Ok(())
}
