//! Timing the candidate tilings on the user's GPU, and keeping the winners.

use std::path::{Path, PathBuf};

use super::bench::{LINEAR, require_floats, run};
use crate::kernel::tunings::Tunings;
use crate::ops::linear::gpu::TunedTilings;
use crate::ops::linear::operand::Operand;
use crate::ops::tensor::matmul;
use crate::testing::{Measurement, Options, or};
use crate::{Error, Result, Stream};

/// A rival must beat the chosen tiling by more than the noise.
const MARGIN: f64 = 0.98;
const TOKENS: [usize; 9] = [1, 8, 16, 32, 64, 128, 256, 512, 4096];

/// The file that holds the winners. Deleting it brings back the built-in choices.
pub fn tunings_path() -> Option<PathBuf> {
    Tunings::path()
}

/// Times every tiling of the `linear` suite's cases on a GPU, and keeps the fastest for the processes that start later.
///
/// Tokens are rounded up to 1 or a power of two from 8 to 4,096, since a winner serves all the counts that round to
/// its own. As each case is saved, `report` is given its built-in choice and its winner.
pub fn tune<E: From<Error>>(
    stream: &Stream,
    options: &Options,
    mut report: impl FnMut(&Measurement, &Measurement) -> Result<(), E>,
) -> Result<(), E> {
    let gpu = stream.device().0.as_ref().ok_or_else(|| stream.device().unsupported("tuning: it has one tiling"))?;
    let case = |of: &Measurement| {
        let [m, _, k] = of.shape;
        let kind = (options.dtype(), of.activations);
        let operand = Operand::for_dense(gpu.arch(), of.format, kind, options.exact_weights, [m, k]);
        TunedTilings::case(gpu, of.format, operand, of.shape)
    };
    let path = writable_path()?;
    let mut tokens = Vec::from_iter(or(&options.tokens, &TOKENS).iter().map(|&m| TunedTilings::tokens(m)));
    tokens.sort_unstable();
    tokens.dedup();

    let mut settle = |rivals: &[Measurement]| match rivals.first() {
        Some(chosen) => report(chosen, keep_winner(&path, &case(chosen), rivals)?),
        None => Ok(()),
    };
    let mut rivals: Vec<Measurement> = Vec::new();
    run(stream, &LINEAR, &Options { tokens, tilings: true, ..options.clone() }, |next| {
        if rivals.last().is_some_and(|last| case(last) != case(&next)) {
            settle(&std::mem::take(&mut rivals))?;
        }
        rivals.push(next);
        Ok::<_, E>(())
    })?;
    settle(&rivals)
}

/// Like [`tune`], for the `matmul` suite: the algorithms of the vendor's BLAS library, and the own kernel. A winner
/// serves exactly its own shape.
pub fn tune_matmul<E: From<Error>>(
    stream: &Stream,
    options: &Options,
    mut report: impl FnMut(&Measurement, &Measurement) -> Result<(), E>,
) -> Result<(), E> {
    let library = stream.device().0.as_ref().map(|gpu| gpu.blas()).transpose().map_err(Error::from)?.flatten();
    library.ok_or_else(|| stream.device().unsupported("tuning dense matmuls: it has no BLAS library"))?;
    require_floats(options)?;
    let path = writable_path()?;
    let mut all = Vec::<(String, Vec<Measurement>)>::new();
    matmul::bench::with_cases(stream, &Options { tilings: true, ..options.clone() }, &mut |case, next| {
        match all.last_mut() {
            Some((last, rivals)) if last == case => rivals.push(next),
            _ => all.push((case.to_owned(), vec![next])),
        }
        true
    })?;
    all.iter().try_for_each(|(case, rivals)| report(&rivals[0], keep_winner(&path, case, rivals)?))
}

fn unsaved(why: String) -> Error {
    Error::Driver(format!("cannot save the tunings: {why}").into())
}

fn writable_path() -> Result<PathBuf> {
    tunings_path().ok_or_else(|| unsaved("there is no home folder; set LOWBIT_CACHE".into()))
}

fn keep_winner<'a>(path: &Path, case: &str, rivals: &'a [Measurement]) -> Result<&'a Measurement> {
    let winner = winner(rivals).expect("a case has a measurement");
    let saved = Tunings::keep(path, case, winner.tiling.as_deref().unwrap_or_default());
    saved.map(|()| winner).map_err(|error| unsaved(format!("{}: {error}", path.display())))
}

/// The first of the rivals is the built-in choice. One that is less accurate than that does not count.
fn winner(rivals: &[Measurement]) -> Option<&Measurement> {
    let chosen = rivals.first()?;
    let better = |rival: &&Measurement| rival.seconds < MARGIN * chosen.seconds && rival.error <= 1.5 * chosen.error;
    Some(rivals.iter().filter(better).min_by(|a, b| a.seconds.total_cmp(&b.seconds)).unwrap_or(chosen))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Activations, Format};

    #[test]
    fn the_winner_is_clearly_faster_and_as_accurate() {
        let best = |rivals: &[(f64, f64)]| {
            let rivals = Vec::from_iter(rivals.iter().map(|&(seconds, error)| Measurement {
                op: "linear",
                format: Format::Q4K,
                activations: Activations::Native,
                shape: [1; 3],
                tiling: None,
                seconds,
                error,
                bound: 5e-3,
                bytes: 1.0,
                operations: 1.0,
            }));
            winner(&rivals).map(|winner| winner.seconds)
        };
        assert_eq!(best(&[]), None);
        assert_eq!(best(&[(10.0, 3e-3), (9.9, 3e-3)]), Some(10.0));
        assert_eq!(best(&[(10.0, 3e-3), (9.0, 3e-3), (8.0, 3.1e-3), (1.0, f64::INFINITY), (2.0, 0.1)]), Some(8.0));
    }
}
