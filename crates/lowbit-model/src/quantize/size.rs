//! The formats that do the least harm in a file of a given size.

use lowbit_formats::Format::{self, *};
use lowbit_formats::TensorInfo;
use lowbit_formats::gguf::{Metadata, Part};

use super::sensitivity::Sample;
use super::{QuantizeOptions, importance};
use crate::checkpoint::Entry;
use crate::{Checkpoint, Error, Formats, Progress, Result, Unit};

/// The formats that are the best of their size for some matrices, from the smallest up.
const LADDER: [Format; 17] =
    [Iq1S, Iq1M, Iq2Xxs, Iq2Xs, Iq2S, Q2K, Iq3Xxs, Iq3S, Iq4Xs, Iq4Nl, Q4K, Q4_1, Q5_0, Q5K, Q5_1, Q6K, Q8_0];

/// The coarsest formats are slow to try, so those that are more bits than this below the mean are left out.
const MAX_BITS_BELOW_MEAN: f64 = 2.0;

/// A format that a matrix could have.
#[derive(Clone, Copy)]
struct Candidate {
    format: Format,
    /// With its padding in the file.
    bytes: u64,
    divergence: f64,
}

pub(super) struct Fit<'a> {
    pub checkpoint: &'a Checkpoint,
    pub options: QuantizeOptions<'a>,
    pub metadata: &'a Metadata,
    pub max_bytes: u64,
}

impl Fit<'_> {
    /// Replaces the recipe's `formats`, except where they are dense, `given` by the user or the model's own.
    pub fn choose(&self, given: &[Option<Format>], formats: &mut [Formats], progress: &dyn Progress) -> Result<()> {
        let entries = self.checkpoint.entries();
        let is_free = |&index: &usize| {
            let is_kept = self.checkpoint.keeps_format(&entries[index], self.options.recipe);
            given[index].is_none() && !formats[index].used.is_dense() && !is_kept
        };
        let free = Vec::from_iter((0..entries.len()).filter(is_free));
        let mut ladders = free.iter().map(|&index| self.ladder(&entries[index])).collect::<Result<Vec<_>>>()?;
        let mut set = |chosen: &[Candidate]| {
            for (&index, candidate) in free.iter().zip(chosen) {
                formats[index] = Formats { wanted: candidate.format, used: candidate.format };
            }
            self.file_bytes(formats)
        };

        let coarsest = first_of_each(&ladders);
        let least = set(&coarsest)?;
        let Some(spare) = self.max_bytes.checked_sub(least) else {
            let wanted = self.max_bytes;
            return Err(Error::Argument(format!(
                "this model takes at least {least} bytes, and cannot fit in {wanted}"
            )));
        };
        let room = total_bytes(&coarsest) + spare;
        let weights: usize = free.iter().map(|&index| entries[index].slot.shape.iter().product::<usize>()).sum();
        let shorter = without_coarsest(&ladders, 8.0 * room as f64 / weights as f64 - MAX_BITS_BELOW_MEAN);
        if total_bytes(&first_of_each(&shorter)) <= room {
            ladders = shorter;
        }

        progress.begin("trying formats", free.len() as u64, Unit::Chunks);
        for (&index, ladder) in free.iter().zip(&mut ladders) {
            self.measure(&entries[index], ladder)?;
            progress.advance(1);
        }
        progress.end();
        set(&climb(&ladders, room)).map(drop)
    }

    /// The formats whose blocks divide the entry's rows, from the smallest up. The one that it has would cost nothing.
    fn ladder(&self, entry: &Entry) -> Result<Vec<Candidate>> {
        let alignment = self.metadata.optional("general.alignment")?.unwrap_or(32);
        let own = Some(entry.format).filter(|own| !own.is_dense() && own.ggml_id().is_some());
        let fitting = LADDER.into_iter().chain(own).filter(|it| entry.slot.matrix()[1].is_multiple_of(it.block_len()));
        let bytes = |format| (entry.slot.bytes(format) as u64).next_multiple_of(alignment);
        let mut ladder =
            Vec::from_iter(fitting.map(|format| Candidate { format, bytes: bytes(format), divergence: 0.0 }));
        ladder.sort_by_key(|candidate| candidate.bytes);
        Ok(ladder)
    }

    fn measure(&self, entry: &Entry, ladder: &mut [Candidate]) -> Result<()> {
        let importance = importance::measured_or_guessed(self.options, self.checkpoint, &entry.slot)?;
        let tensor = self.checkpoint.read_for_gguf(entry)?;
        let sample = Sample::new(tensor.data()?, importance.as_deref(), &entry.slot, self.checkpoint)?;
        for candidate in ladder {
            candidate.divergence = sample.divergence(candidate.format)?;
        }
        Ok(())
    }

    fn file_bytes(&self, formats: &[Formats]) -> Result<u64> {
        let info = |(entry, formats): (&Entry, &Formats)| {
            TensorInfo::new(self.checkpoint.gguf_name(&entry.slot), formats.used, &entry.slot.shape)
        };
        let mut tensors = Vec::from_iter(self.checkpoint.entries().iter().zip(formats).map(info));
        super::scales::append(self.checkpoint, &mut tensors);
        Ok(Part::whole("the output", self.metadata, &tensors)?.bytes())
    }
}

fn first_of_each(ladders: &[Vec<Candidate>]) -> Vec<Candidate> {
    ladders.iter().map(|ladder| ladder[0]).collect()
}

fn total_bytes(candidates: &[Candidate]) -> u64 {
    candidates.iter().map(|candidate| candidate.bytes).sum()
}

/// Each ladder from its first format of at least `bits`, and with its last in any case.
fn without_coarsest(ladders: &[Vec<Candidate>], bits: f64) -> Vec<Vec<Candidate>> {
    let shorten = |ladder: &Vec<Candidate>| {
        let first = ladder.iter().position(|candidate| candidate.format.bits_per_value() >= bits);
        ladder[first.unwrap_or(ladder.len() - 1)..].into()
    };
    ladders.iter().map(shorten).collect()
}

/// A candidate of each ladder. From the bottom, it keeps taking the step that saves the most divergence for its bytes,
/// among those for which there is `room`.
fn climb(ladders: &[Vec<Candidate>], room: u64) -> Vec<Candidate> {
    let mut chosen = first_of_each(ladders);
    loop {
        let spare = room - total_bytes(&chosen);
        let steps = ladders.iter().enumerate().flat_map(|(index, ladder)| ladder.iter().map(move |&to| (index, to)));
        let rated = steps.filter_map(|(index, to)| {
            let saved = chosen[index].divergence - to.divergence;
            let more_bytes = to.bytes.saturating_sub(chosen[index].bytes);
            // A step to a better format of the same size has an infinite rate.
            (saved > 0.0 && more_bytes <= spare).then(|| (saved / more_bytes as f64, index, to))
        });
        let Some((_, index, to)) = rated.max_by(|a, b| a.0.total_cmp(&b.0)) else { return chosen };
        chosen[index] = to;
    }
}
