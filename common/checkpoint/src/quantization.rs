//! Recognising re-uploads in quantisation schemes that no kernel reads, such as AWQ and GPTQ.

use anyhow::{Result, bail};
use serde_json::Value;

use crate::Checkpoint;

/// How the names of scales end in the encodings that a config need not announce.
const KNOWN_SCALES: [&str; 3] = [".weight_scale_inv", ".scale2", ".qs"];

/// The config's `quant_method`, if it is one that cannot be read.
pub fn unsupported_quant_method(config: &Value) -> Option<String> {
    let blocks = [config, &config["text_config"]].map(|part| &part["quantization_config"]);
    let block = blocks.into_iter().find(|block| block.is_object())?;
    let format = block["format"].as_str().unwrap_or_default();
    match block["quant_method"].as_str() {
        Some("fp8") if block["weight_block_size"].is_null() => {
            Some("\"fp8\" without a weight_block_size".to_owned())
        }
        Some("fp8" | "mxfp4") => None,
        Some("compressed-tensors") if format.starts_with("mxfp4") => None,
        Some("compressed-tensors") if has_readable_groups(block, format) => None,
        Some(method) if format.is_empty() => Some(format!("{method:?}")),
        Some(method) => Some(format!("{method:?} in the format {format:?}")),
        None if config["quantization"].is_object() => Some("of MLX".to_owned()),
        None => None,
    }
}

/// Whether compressed-tensors has made every matrix symmetric int4, or FP8 by rows or blocks.
fn has_readable_groups(block: &Value, format: &str) -> bool {
    let is_readable = |group: &Value| {
        let weights = &group["weights"];
        let scheme = (format, weights["num_bits"].as_u64(), weights["strategy"].as_str());
        let is_known = matches!(
            scheme,
            ("pack-quantized", Some(4), Some("group" | "channel"))
                | ("float-quantized", Some(8), Some("channel" | "block"))
        );
        is_known && weights["symmetric"] != false && weights["actorder"] != "group"
    };
    block["config_groups"].as_object().is_some_and(|groups| groups.values().all(is_readable))
}

impl Checkpoint {
    /// A config often outlives the weights that it was written for, so the tensors must agree.
    pub(crate) fn ensure_readable_quantization(&self) -> Result<()> {
        let Some(method) = unsupported_quant_method(&self.config) else { return Ok(()) };
        let is_known_scale = |name: &str| KNOWN_SCALES.iter().any(|end| name.ends_with(end));
        if self.manifest.is_none()
            && self.tensors().any(|(_, tensor)| tensor.element().is_none())
            && !self.tensors().any(|(name, _)| is_known_scale(name))
        {
            bail!(
                "{} has the quant_method {method}, which coli cannot read; use the publisher's own \
                 release (BF16, F16, block FP8, MXFP4 or NVFP4), and shrink it with --quant int4",
                self.folder.display()
            );
        }
        Ok(())
    }
}
