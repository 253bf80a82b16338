//! What mixes tokens: attention with its RoPE and KV cache, and the recurrent ops that stand in for it.

pub(crate) mod delta;
pub(crate) mod flash;
pub(crate) mod kv_append;
pub(crate) mod linear;
pub(crate) mod position;
pub(crate) mod short_conv;
pub(crate) mod slots;
