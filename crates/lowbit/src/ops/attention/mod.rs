//! Attention, with softmax or linear, and what comes before it: RoPE and the append to the KV cache.

pub(crate) mod flash;
pub(crate) mod kv_append;
pub(crate) mod linear;
pub(crate) mod position;
