use super::Matmul;
use super::library::{Algorithm, Translation, case};
use crate::ops::tensor::noise::Noise;
use crate::testing::{Measurement, Options, Report, Timed, by_device, or, poison, time};
use crate::{Result, Stream, Tensor};

/// A layer's matmul without and with a bias, and those of its two gradients: the op's name, whether a and b lie
/// transposed, and whether there is a bias.
const FORMS: [(&str, [bool; 2], bool); 4] = [
    ("matmul_nt", [false, true], false),
    ("matmul_bias", [false, true], true),
    ("matmul_nn", [false, false], false),
    ("matmul_tn", [true, false], false),
];

pub(crate) fn matmul(stream: &Stream, options: &Options, report: Report) -> Result<()> {
    with_cases(stream, options, &mut |_, measurement| report(measurement).is_continue())
}

/// Gives each measurement with the name that its tuning would be kept under, until `report` says to stop.
pub(crate) fn with_cases(
    stream: &Stream,
    options: &Options,
    report: &mut dyn FnMut(&str, Measurement) -> bool,
) -> Result<()> {
    let dtype = options.dtype();
    let gpu = stream.device().0.as_ref();
    let shapes = or(&options.shapes, by_device(stream, &[[1024, 1024]], &[[4096, 4096], [14336, 4096]]));
    let tokens = or(&options.tokens, by_device(stream, &[512], &[512, 4096]));
    let sizes = shapes.iter().flat_map(|&[n, k]| tokens.iter().map(move |&m| [m, n, k]));
    for (shape @ [m, n, k], (op, flips, has_bias)) in sizes.flat_map(|shape| FORMS.map(|form| (shape, form))) {
        let noise = |name, shape: &[usize]| Noise::new(stream, name, dtype, shape);
        let a = noise("a", &if flips[0] { [k, m] } else { [m, k] })?;
        let b = noise("b", &if flips[1] { [n, k] } else { [k, n] })?;
        let bias = noise("bias", &[n])?;
        let x = a.tensor.view().transpose(0, flips[0].into())?;
        let y = b.tensor.view().transpose(0, flips[1].into())?;
        let matmul = if has_bias { Matmul::new().bias(&bias.tensor) } else { Matmul::new() };
        let mut out = Tensor::zeros(stream, dtype, [m, n])?;
        let steps = [x, y].map(|of| [of.strides()[0], of.strides()[1]]);
        let a = &a.values;
        let b = &b.values;
        let bias = &bias.values;
        let reference = |i, j| {
            let terms =
                (0..k).map(|d| a.at(i * steps[0][0] + d * steps[0][1]) * b.at(d * steps[1][0] + j * steps[1][1]));
            terms.sum::<f64>() + if has_bias { bias.at(j) } else { 0.0 }
        };
        let translation = gpu.zip(Translation::new(&matmul.check(stream, x, y, out.view_mut())?));
        let name = translation.map(|(gpu, translation)| case(gpu, &translation.gemm)).unwrap_or_default();

        // The library's algorithms until they run out, and then the own kernel.
        let mut next = Some(if options.tilings { Some(Algorithm::Library(0)) } else { None });
        while let Some(wanted) = next.take() {
            poison(stream, out.view_mut())?;
            let mut used = Algorithm::Own;
            let seconds = time(stream, 1, |_| matmul.run_by(stream, x, y, out.view_mut(), wanted).map(|by| used = by))?;
            if let (Some(_), Algorithm::Library(rank)) = (wanted, used) {
                next = Some(Some(Algorithm::Library(rank + 1)));
            }
            let timed = Timed { op, dtype, shape, seconds, elements: m * k + k * n + m * n, operations: 2 * m * n * k };
            let tiling = gpu.map(|_| used.to_string());
            if !report(&name, Measurement { tiling, ..timed.check(stream, out.view(), reference)? }) {
                return Ok(());
            }
        }
    }
    Ok(())
}
