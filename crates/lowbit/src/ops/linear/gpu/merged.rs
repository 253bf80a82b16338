//! Several products of one input in one launch. merged.cuh is the kernel's side.

use lowbit_gpu::{Stream, Template, kernel_args};

use super::{Call, LinearArgs, Problem, Tiling};
use crate::kernel::template;
use crate::ops::linear::MAX_PARTS;
use crate::{DType, Result};

kernel_args! {
    struct MergedArgs { parts: [LinearArgs; MAX_PARTS] }
}

static MERGED: [Template; 2] = [
    template("MergedPortable", "ops/linear/gpu/merged_portable.cu", MergedArgs::DECL),
    template("MergedGemv", "ops/linear/gpu/merged_gemv.cu", MergedArgs::DECL),
];
static PAIRED: [Template; 2] = [
    template("PairedPortable", "ops/linear/gpu/merged_portable.cu", MergedArgs::DECL),
    template("PairedGemv", "ops/linear/gpu/merged_gemv.cu", MergedArgs::DECL),
];

/// A problem whose tilings suit all the parts: it has all their outputs, and the largest of their tiles.
fn whole(parts: impl IntoIterator<Item = Problem>) -> Problem {
    let join = |all: Problem, part: Problem| Problem {
        row_tiles: all.row_tiles + if part.times_gate { 0 } else { part.row_tiles },
        times_gate: part.times_gate,
        steps: all.steps.min(part.steps),
        tile_bytes: all.tile_bytes.max(part.tile_bytes),
        codebook_bytes: all.codebook_bytes.max(part.codebook_bytes),
        chunks: all.chunks.max(part.chunks),
        ..all
    };
    parts.into_iter().reduce(join).expect("there is one")
}

/// The tiling of one launch for them all.
pub(super) fn choose(parts: &[Problem]) -> Tiling {
    let whole = whole(parts.iter().copied());
    if whole.times_gate {
        return whole.choose();
    }
    // Each part but the last may leave a pair of units short of rows.
    let units = whole.units.saturating_sub(2 * (parts.len() - 1)).max(1);
    Problem { units, ..whole }.choose()
}

/// Each part's jobs. The decode loop wants the same number for every unit, and the spare ones go to the most loaded.
fn deal(calls: &[Call], tiling: Tiling) -> Vec<usize> {
    let problems = Vec::from_iter(calls.iter().map(|call| call.problem));
    let Tiling::GemvTma { tiles, row_waves, cluster, .. } = tiling else {
        return problems.iter().map(|part| part.blocks(tiling)).collect();
    };
    let mut jobs = Vec::from_iter(problems.iter().map(|part| part.row_tiles.div_ceil(tiles * row_waves)));
    let fewest: usize = jobs.iter().sum();
    for _ in fewest..fewest.next_multiple_of((problems[0].units / cluster).max(1)) {
        let load = |&index: &usize| {
            problems[index].row_tiles * problems[index].steps * problems[index].tile_bytes / jobs[index]
        };
        let Some(index) = (0..jobs.len()).filter(|&index| jobs[index] < problems[index].row_tiles).max_by_key(load)
        else {
            break;
        };
        jobs[index] += 1;
    }
    jobs
}

/// # Safety
/// As for [`super::launch`], of each of two or more calls. The tiling is not the prefill loop's.
pub(super) unsafe fn launch(stream: &Stream, calls: &[Call], y: DType, tiling: Tiling) -> Result<()> {
    let (gpu, whole) = (stream.gpu(), whole(calls.iter().map(|call| call.problem)));
    let mut args = MergedArgs { parts: [calls[0].args; MAX_PARTS] };
    for (call, part) in calls.iter().zip(&mut args.parts) {
        *part = LinearArgs { x_map: call.x.map_for(gpu, &call.problem, tiling)?, ..call.args };
    }
    let format = |index: usize| whole.decoder(calls[index.min(calls.len() - 1)].weight);
    let cluster = if let Tiling::GemvTma { cluster, .. } = tiling { Some(cluster) } else { None };
    let ([portable, decode], formats, blocks) = if whole.times_gate {
        (&PAIRED, vec![format(0), format(1)], whole.blocks(tiling))
    } else {
        let mut first_job = 0;
        for (jobs, part) in deal(calls, tiling).into_iter().zip(&mut args.parts) {
            (part.first_job, part.jobs) = (first_job as u32, jobs as u32);
            first_job += jobs;
        }
        (&MERGED, vec![calls.len().into(), format(0), format(1), format(2)], first_job * cluster.unwrap_or(1))
    };
    let params = [&formats[..], &[whole.arithmetic(), y.into()], &whole.numbers(tiling)].concat();
    let kernel = gpu.kernel(if cluster.is_some() { decode } else { portable }, &params)?;
    // SAFETY: each block does what it would in its part's own launch, or in the two of a pair, which have one shape.
    Ok(unsafe { stream.launch(&kernel, blocks as u64, &args) }?)
}

#[cfg(all(test, feature = "diagnostics"))]
mod tests {
    use lowbit_gpu::Gpu;

    use crate::{DType, Device, Format, Linear, MergedLinear, Tensor, Weight};

    #[test]
    fn queries_keys_and_values_of_two_formats_are_one_launch() {
        for (arch, kernel) in [("sm_90a", "MergedGemv"), ("sm_75", "MergedPortable"), ("gfx942", "MergedPortable")] {
            let gpu = Gpu::survey(arch).unwrap();
            let stream = Device(Some(gpu.clone())).stream().unwrap();
            // SAFETY: a survey runs no kernel.
            let hollow = |(format, n)| unsafe { Weight::hollow(&stream, format, [n, 4096]) }.unwrap();
            let weights = [(Format::Q4K, 5120), (Format::Q6K, 1024)].map(hollow);
            let [x, mut y] = [4096, 6144].map(|len| Tensor::zeros(&stream, DType::F16, [1, len]).unwrap());
            MergedLinear::new(&weights.each_ref().map(Linear::new)).run(&stream, &x, &mut y).unwrap();
            assert_eq!(Vec::from_iter(gpu.instances().iter().map(|instance| instance.template.name)), [kernel]);
        }
    }
}
