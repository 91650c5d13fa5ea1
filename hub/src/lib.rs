//! Downloads from the Hugging Face hub into its standard cache.
