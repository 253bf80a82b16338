//! What runs sequences through a [`Model`](crate::Model).

mod batch;
mod importance;
mod kv_cache;
mod session;

pub use session::Session;
