//! llama.cpp's order of the value heads in Qwen 3.5's delta rule.
//!
//! A folder has the value heads of one key head side by side. A GGUF file, and so an importance matrix, has the first
//! value head of every key head, then the second of each, and so on. A model runs in the order that it is stored in,
//! since the columns of a quantized matrix cannot be moved one by one.

use crate::schema::Slot;
use crate::spec::{DeltaSpec, HeadOrder};

/// How the rows or the columns of a slot move on their way into a GGUF file.
#[derive(Clone, Copy)]
pub(crate) struct Tiling {
    /// Whether it is the columns that move.
    pub of_columns: bool,
    /// Those before the value heads, which stay.
    fixed: usize,
    head_size: usize,
    key_heads: usize,
    value_heads: usize,
}

impl Tiling {
    pub fn of(slot: &Slot) -> Option<Self> {
        let spec = slot.delta.filter(|spec| spec.order == HeadOrder::GroupedUntilGguf)?;
        let DeltaSpec { key_heads, value_heads, value_size, .. } = spec;
        let (fixed, head_size) = match slot.stem {
            "attn_qkv" | "ssm_conv1d" => (2 * spec.key_width(), value_size),
            "attn_gate" | "ssm_out" => (0, value_size),
            "ssm_beta" | "ssm_alpha" | "ssm_a" | "ssm_dt.bias" => (0, 1),
            _ => return None,
        };
        Some(Self { of_columns: slot.stem == "ssm_out", fixed, head_size, key_heads, value_heads })
    }

    /// The same, for a slot whose columns move.
    pub fn of_columns(slot: &Slot) -> Option<Self> {
        Self::of(slot).filter(|tiling| tiling.of_columns)
    }

    /// From a folder's order to GGUF's. `items` are all the rows, or the columns of one row.
    pub fn apply<T: Copy>(self, items: &[T]) -> Vec<T> {
        self.transpose(items, self.key_heads)
    }

    /// The other way.
    pub fn undo<T: Copy>(self, items: &[T]) -> Vec<T> {
        self.transpose(items, self.value_heads / self.key_heads)
    }

    /// Takes the heads for a matrix with so many rows.
    fn transpose<T: Copy>(self, items: &[T], rows: usize) -> Vec<T> {
        let item_len = items.len() / (self.fixed + self.value_heads * self.head_size);
        let (fixed, moving) = items.split_at(self.fixed * item_len);
        let heads = Vec::from_iter(moving.chunks(self.head_size * item_len));
        let columns = self.value_heads / rows;
        let moved = (0..self.value_heads).map(|at| heads[at % rows * columns + at / rows]);
        Vec::from_iter([fixed].into_iter().chain(moved)).concat()
    }
}
