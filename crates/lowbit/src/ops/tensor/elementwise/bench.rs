use crate::ops::tensor::noise::Noise;
use crate::ops::tensor::reduce::cases::reference;
use crate::testing::{Options, Report, Timed, by_device, or, poison, time};
use crate::{Bias, Binary, DType, Reduce, Result, Stream, Tensor, Unary, View, ViewMut, copy};

const WIDTH: usize = 8192;

/// Maps and reductions of an M × 8192 matrix, which on a GPU is larger than any cache.
pub(crate) fn elementwise(stream: &Stream, options: &Options, report: Report) -> Result<()> {
    let dtype = options.dtype();
    for &m in or(&options.tokens, by_device(stream, &[1024], &[16_384])) {
        let count = m * WIDTH;
        let a = Noise::new(stream, "a", dtype, &[m, WIDTH])?;
        let b = Noise::new(stream, "b", dtype, &[m, WIDTH])?;
        let x = a.tensor.view();
        let y = b.tensor.view();
        let row = b.tensor.view().select(0, 0)?;
        let a = |i, j| a.values.at(i * WIDTH + j);
        let b = |i, j| b.values.at(i * WIDTH + j);
        let of = |reduce, len, at: &dyn Fn(usize) -> f64| reference(reduce, &Vec::from_iter((0..len).map(at)));
        let reduce = |reduce: Reduce, x: View, dims: &[usize], mut out: ViewMut| reduce.run(stream, x, dims, &mut out);

        type Case<'a> = (
            &'static str,
            ([usize; 2], DType, usize),
            &'a dyn Fn(ViewMut) -> Result<()>,
            &'a (dyn Fn(usize, usize) -> f64 + Sync),
        );
        let (one, two) = (([m, WIDTH], dtype, 2 * count), ([m, WIDTH], dtype, 3 * count));
        let to = |shape| (shape, DType::F32, count);
        let cases: [Case; 11] = [
            ("copy", one, &|mut out| copy(stream, x, &mut out), &a),
            (
                "transpose",
                ([WIDTH, m], dtype, 2 * count),
                &|mut out| copy(stream, x.transpose(0, 1)?, &mut out),
                &|i, j| a(j, i),
            ),
            ("exp", one, &|mut out| Unary::Exp.run(stream, x, &mut out), &|i, j| a(i, j).exp()),
            ("tanh", one, &|mut out| Unary::Tanh.run(stream, x, &mut out), &|i, j| a(i, j).tanh()),
            ("silu", one, &|mut out| Unary::Silu.run(stream, x, &mut out), &|i, j| a(i, j) / (1.0 + (-a(i, j)).exp())),
            ("add", two, &|mut out| Binary::Add.run(stream, x, y, &mut out), &|i, j| a(i, j) + b(i, j)),
            ("bias_relu", one, &|mut out| Bias::new(1).relu().run(stream, x, row, &mut out), &|i, j| {
                (a(i, j) + b(0, j)).max(0.0)
            }),
            ("sum_rows", to([m, 1]), &|out| reduce(Reduce::Sum, x, &[1], out), &|i, _| {
                of(Reduce::Sum, WIDTH, &|j| a(i, j))
            }),
            ("sum_columns", to([1, WIDTH]), &|out| reduce(Reduce::Sum, x, &[0], out), &|_, j| {
                of(Reduce::Sum, m, &|i| a(i, j))
            }),
            ("sum", to([1, 1]), &|out| reduce(Reduce::Sum, x, &[0, 1], out), &|_, _| (0..count).map(|j| a(0, j)).sum()),
            ("max_rows", to([m, 1]), &|out| reduce(Reduce::Max, x, &[1], out), &|i, _| {
                of(Reduce::Max, WIDTH, &|j| a(i, j))
            }),
        ];
        for (op, (shape, out_type, elements), call, reference) in cases {
            let mut out = Tensor::zeros(stream, out_type, shape)?;
            poison(stream, out.view_mut())?;
            let seconds = time(stream, 1, |_| call(out.view_mut()))?;
            let timed = Timed { op, dtype, shape: [m, WIDTH, 0], seconds, elements, operations: count };
            if !timed.report((stream, report), out.view(), reference)? {
                return Ok(());
            }
        }
    }
    Ok(())
}
