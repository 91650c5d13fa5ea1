//! Declaring norms.

use coli_device::ops::Norm;

use crate::scope::Scope;

/// RMSNorm with the weight `name.weight`. A wider row is normalised in groups, as heads are.
pub fn rms_norm(scope: &Scope, name: &str, width: usize, epsilon: f32) -> Norm {
    Norm { weight: Some(scope.at(name).vector("weight", &[width])), ..Norm::rms(width, epsilon) }
}

/// RMSNorm that stores one less than its weight, as Gemma's and Qwen's do outside a GGUF.
pub fn zero_centred_norm(scope: &Scope, name: &str, width: usize, epsilon: f32) -> Norm {
    Norm { plus_one: !scope.is_gguf(), ..rms_norm(scope, name, width, epsilon) }
}

pub fn layer_norm(scope: &Scope, name: &str, width: usize, epsilon: f32) -> Norm {
    let bias = Some(scope.at(name).vector("bias", &[width]));
    Norm { bias, ..rms_norm(scope, name, width, epsilon) }
}
