//! The building blocks that families share.

pub mod attention;
pub mod attention_cost;
pub mod compressed;
pub mod conv1d;
pub mod delta_net;
pub mod draft_input;
pub mod hyper;
pub mod indexer;
pub mod kda;
pub mod mixer;
pub mod mla;
pub mod mlp;
pub mod moe;
pub mod ngram;
pub mod norm;
pub mod pool;
pub mod proportional_rope;
pub mod residual;
pub mod rope;
pub mod router;
pub mod sandwich;
