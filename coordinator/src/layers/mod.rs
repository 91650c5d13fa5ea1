//! The building blocks that families share.

pub mod attention;
pub mod decoder;
pub mod norm;
pub mod rope;
pub mod router;
