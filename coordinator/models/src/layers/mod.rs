//! The building blocks that families share.

pub mod attention;
pub mod config;
pub mod convolution;
pub mod decoder;
pub mod delta;
pub mod gathered;
pub mod grouped;
pub mod hyper;
pub mod indexer;
pub mod kda;
pub mod mla;
pub mod mlp;
pub mod moe;
pub mod ngram;
pub mod norm;
pub mod pool;
pub mod residual;
pub mod rope;
pub mod router;
pub mod scalar;
pub mod self_attention;
pub mod transformer;
