//! How a stored tensor differs from the [`Slot`] that it fills.

use std::borrow::Cow;
use std::ops::Range;

use rayon::prelude::*;

use crate::schema::Slot;
use crate::spec::DeltaSpec;

/// The *rows* of a slot are its first dimension, or its second if the first counts experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Layout {
    Same,
    /// It has one more dimension, of length one, at this place.
    ExtraDimension(usize),
    /// A matrix is `[K, N]`.
    Transposed,
    /// In each head of this many rows, RoPE's pairs are half a head apart instead of neighbours.
    SplitPairs(usize),
    /// The first or the second half of twice as many rows.
    HalfOfRows(usize),
    /// The even or the odd ones of twice as many rows.
    AlternateRows(usize),
    /// The same, in matrices that are transposed.
    AlternateColumns(usize),
    /// A delta rule's queries, keys, values and gates are one tensor.
    Qkvz,
    /// The same, with those of one key head after those of another.
    QkvzByKeyHead,
    /// Each expert is a tensor of its own, with its number where the name has a `*`.
    PerExpert,
    /// A norm's weight, less one.
    MinusOne,
    /// The logarithm of the values' negatives.
    LogOfNegative,
}

impl Layout {
    /// The names of the stored tensors that make up the one of this name.
    pub fn stored_names(self, name: &str, slot: &Slot) -> impl Iterator<Item = String> {
        let count = if self == Self::PerExpert { slot.shape[0] } else { 1 };
        (0..count).map(move |expert| name.replace('*', &expert.to_string()))
    }

    /// The shape of each of them.
    pub fn stored_shape(self, slot: &Slot) -> Vec<usize> {
        let (mut shape, rows) = (slot.shape.clone(), usize::from(slot.per_expert));
        shape[rows] = self.stored_rows(slot);
        match self {
            Self::ExtraDimension(place) => shape.insert(place, 1),
            Self::Transposed | Self::AlternateColumns(_) => shape.swap(rows, rows + 1),
            Self::PerExpert => drop(shape.remove(0)),
            _ => {}
        }
        shape
    }

    /// The layout of a bias whose weight has this one.
    pub fn of_bias(self) -> Self {
        match self {
            Self::Transposed | Self::ExtraDimension(_) => Self::Same,
            other => other,
        }
    }

    /// What makes a slot's value of a stored one, if they differ.
    pub fn function(self) -> Option<fn(f32) -> f32> {
        match self {
            Self::MinusOne => Some(|stored| stored + 1.0),
            Self::LogOfNegative => Some(|stored| -stored.exp()),
            _ => None,
        }
    }

    /// The bytes of `part` of the slot's first dimension, in the slot's order, for values that take `size` bytes each.
    pub fn undo<'a>(self, stored: &[&'a [u8]], slot: &Slot, size: usize, part: Range<usize>) -> Cow<'a, [u8]> {
        let bytes = stored[0];
        match self {
            Self::PerExpert => return stored[part].concat().into(),
            Self::Same | Self::ExtraDimension(_) | Self::MinusOne | Self::LogOfNegative => {
                let len = bytes.len() / slot.shape[0];
                return bytes[part.start * len..part.end * len].into();
            }
            _ => {}
        }
        let (matrices, rows) = if slot.per_expert { (slot.shape[0], slot.shape[1]) } else { (1, slot.shape[0]) };
        let wanted = if slot.per_expert { part.start * rows..part.end * rows } else { part };
        let (matrix_len, stored_rows) = (bytes.len() / matrices, self.stored_rows(slot));
        let row_len = matrix_len / stored_rows;
        let mut out = vec![0; wanted.len() * row_len];
        out.par_chunks_mut(row_len).zip(wanted).with_min_len(32).for_each(|(out, index)| {
            let matrix = &bytes[index / rows * matrix_len..][..matrix_len];
            let row = self.stored_row(slot, index % rows);
            if matches!(self, Self::Transposed | Self::AlternateColumns(_)) {
                let column = matrix.chunks(size).skip(row).step_by(stored_rows);
                out.chunks_mut(size).zip(column).for_each(|(out, value)| out.copy_from_slice(value));
            } else {
                out.copy_from_slice(&matrix[row * row_len..][..row_len]);
            }
        });
        out.into()
    }

    /// A matrix's rows in a folder's order again. That is all that a quantized module of one slot keeps of a layout.
    pub fn redo_rows<'a>(self, bytes: &'a [u8], slot: &Slot) -> Cow<'a, [u8]> {
        let Self::SplitPairs(_) = self else { return bytes.into() };
        let (len, mut out) = (bytes.len() / slot.shape[0], vec![0; bytes.len()]);
        for (row, from) in bytes.chunks(len).enumerate() {
            out[self.stored_row(slot, row) * len..][..len].copy_from_slice(from);
        }
        out.into()
    }

    /// The rows of the stored tensor, which may have those of other slots too.
    pub fn stored_rows(self, slot: &Slot) -> usize {
        let rows = slot.shape[usize::from(slot.per_expert)];
        match self {
            Self::HalfOfRows(_) | Self::AlternateRows(_) | Self::AlternateColumns(_) => 2 * rows,
            Self::Qkvz | Self::QkvzByKeyHead => qkvz_widths(slot).iter().sum(),
            _ => rows,
        }
    }

    /// Where one of the slot's rows is among those.
    pub fn stored_row(self, slot: &Slot, row: usize) -> usize {
        match self {
            Self::SplitPairs(head) => {
                let within = row % head;
                row - within + within / 2 + within % 2 * (head / 2)
            }
            Self::HalfOfRows(half) => half * slot.shape[usize::from(slot.per_expert)] + row,
            Self::AlternateRows(parity) | Self::AlternateColumns(parity) => 2 * row + parity,
            Self::Qkvz if slot.stem == "attn_gate" => delta(slot).qkv_width() + row,
            Self::QkvzByKeyHead => ungroup(Self::Qkvz.stored_row(slot, row), &qkvz_widths(slot), delta(slot).key_heads),
            _ => row,
        }
    }
}

fn delta(slot: &Slot) -> DeltaSpec {
    slot.delta.expect("only a delta rule's tensors have this layout")
}

fn qkvz_widths(slot: &Slot) -> [usize; 4] {
    let spec = delta(slot);
    [spec.key_width(), spec.key_width(), spec.value_width(), spec.value_width()]
}

/// Where a row of parts with these `widths` is, if they are stored as `groups` that each have their share of every part.
pub(crate) fn ungroup(mut row: usize, widths: &[usize], groups: usize) -> usize {
    let group_len = widths.iter().sum::<usize>() / groups;
    let mut start = 0;
    for &width in widths {
        let share = width / groups;
        if row < width {
            return row / share * group_len + start + row % share;
        }
        row -= width;
        start += share;
    }
    unreachable!("the row is in one of the parts")
}
