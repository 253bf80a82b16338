use crate::ops::tensor::noise::Noise;
use crate::testing::{Options, Report, Timed, by_device, or, poison, time};
use crate::{Conv, Result, Stream, Tensor};

/// The channels and the side of the image in ResNet-50's four stages.
const STAGES: [[usize; 2]; 4] = [[64, 56], [128, 28], [256, 14], [512, 7]];

/// ResNet-50's 3 × 3 convolutions on M images, with the channels last and with them second.
pub(crate) fn conv(stream: &Stream, options: &Options, report: Report) -> Result<()> {
    let dtype = options.dtype();
    for &images in or(&options.tokens, by_device(stream, &[4], &[256])) {
        for ([channels, side], (op, last)) in
            STAGES.into_iter().flat_map(|of| [(of, ("conv_nhwc", true)), (of, ("conv_nchw", false))])
        {
            let stored = |[n, c, y, x]: [usize; 4]| if last { [n, y, x, c] } else { [n, c, y, x] };
            let order = if last { [0, 3, 1, 2] } else { [0, 1, 2, 3] };
            let image = stored([images, channels, side, side]);
            let filter = stored([channels, channels, 3, 3]);
            let x = Noise::new(stream, "x", dtype, &image)?;
            let weight = Noise::new(stream, "weight", dtype, &filter)?;
            let mut out = Tensor::zeros(stream, dtype, image)?;
            let rows = [image[0] * image[1] * image[2], image[3]];
            poison(stream, out.view_mut().reshape(rows)?)?;
            let conv = Conv::new().padding([1]);
            let views = [x.tensor.view().permute(order)?, weight.tensor.view().permute(order)?];
            let seconds = time(stream, 1, |_| conv.run(stream, views[0], views[1], out.view_mut().permute(order)?))?;

            let flat =
                |shape: [usize; 4], at| shape.into_iter().zip(stored(at)).fold(0, |flat, (size, i)| flat * size + i);
            let x = &x.values;
            let weight = &weight.values;
            let reference = |row: usize, column| {
                let at = [row / image[2] / image[1], row / image[2] % image[1], row % image[2], column];
                let [n, output, i, j] = order.map(|dim| at[dim]);
                let terms = (0..9 * channels).map(|k| (k / 9, k / 3 % 3, k % 3));
                let inside = terms.filter(|(_, u, v)| (1..=side).contains(&(i + u)) && (1..=side).contains(&(j + v)));
                let term = |(c, u, v)| {
                    x.at(flat(image, [n, c, i + u - 1, j + v - 1])) * weight.at(flat(filter, [output, c, u, v]))
                };
                inside.map(term).sum()
            };
            let shape @ [m, n, k] = [images * side * side, channels, 9 * channels];
            let timed = Timed { op, dtype, shape, seconds, elements: 2 * m * n + n * k, operations: 2 * m * n * k };
            if !timed.report((stream, report), out.view().reshape(rows)?, reference)? {
                return Ok(());
            }
        }
    }
    Ok(())
}
