//! A mixture of experts (MoE): the router, the experts' GEMM, and the combining of their outputs.

pub(crate) mod experts;
pub(crate) mod router;
