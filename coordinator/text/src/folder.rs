//! What the JSON files of a model's folder, or the keys of a GGUF, say about its text.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde_json::{Map, Value};

use crate::sampling::Params;
use crate::{gguf_settings, model_cards};

pub(crate) struct Folder {
    /// This is a file for a GGUF that is read in place, so no other file is found in it.
    pub path: PathBuf,
    pub gguf: Option<coli_gguf::Header>,
    /// `tokenizer_config.json`, over the older `special_tokens_map.json`.
    pub tokenizer_config: Value,
    config: Value,
    generation_config: Value,
}

impl Folder {
    pub fn open(path: &Path) -> Result<Self> {
        if let Some(file) = coli_gguf::keys_file(path)? {
            let header = coli_gguf::Header::open(&file)?;
            return Ok(Self {
                path: if file.ends_with(coli_gguf::KEYS_FILE) { path.to_owned() } else { file },
                tokenizer_config: gguf_settings::tokenizer_config(&header),
                config: gguf_settings::config(&header),
                generation_config: gguf_settings::generation_config(&header),
                gguf: Some(header),
            });
        }
        let mut tokenizer_config = read_object(path, "special_tokens_map.json")?;
        tokenizer_config.extend(read_object(path, "tokenizer_config.json")?);
        Ok(Self {
            path: path.to_owned(),
            gguf: None,
            tokenizer_config: tokenizer_config.into(),
            config: read_object(path, "config.json")?.into(),
            generation_config: read_object(path, "generation_config.json")?.into(),
        })
    }

    /// The fields of a JSON file. There are none if it does not exist.
    pub fn json(&self, name: &str) -> Result<Value> {
        read_object(&self.path, name).map(Value::from)
    }

    /// The text of a file, with LF for its line ends, if it exists.
    pub fn text(&self, name: &str) -> Result<Option<String>> {
        let path = self.path.join(name);
        let text = path.exists().then(|| coli_host::text::read(&path)).transpose()?;
        Ok(text.map(|text| text.replace("\r\n", "\n").replace('\r', "\n")))
    }

    pub fn model_type(&self) -> &str {
        match self.config["model_type"].as_str().unwrap_or_default() {
            // Kimi K3 has this type in an export without its vision tower.
            "kimi_linear" => "kimi_k3",
            own => own,
        }
    }

    /// The spelling of `eos_token` or one of its like.
    pub fn special_token(&self, key: &str) -> Option<&str> {
        let token = &self.tokenizer_config[key];
        token.as_str().or(token["content"].as_str())
    }

    /// Every `eos_token_id` of the config files.
    pub fn stated_stop_ids(&self) -> Vec<u32> {
        let holders = [&self.generation_config, &self.config, &self.config["text_config"]];
        // `transformers` saves a default for Inkling that is an ordinary token.
        let is_true =
            |holder: &&Value| holder["model_type"] != "inkling_text" || holder["eos_token_id"] != 2;
        let stated =
            holders.into_iter().filter(is_true).flat_map(|holder| match &holder["eos_token_id"] {
                Value::Array(ids) => ids.as_slice(),
                id => std::slice::from_ref(id),
            });
        stated.filter_map(number).filter(|&id| id >= 0.0).map(|id| id as u32).collect()
    }

    /// The publisher's settings if it gives any, with the rest neutral as in `transformers`.
    pub fn recommended_sampling(&self) -> Result<Params> {
        let file = self.path.join("generation_config.json");
        let stated = |key: &str| {
            let value = &self.generation_config[key];
            let read = number(value).map(|number| number as f32);
            ensure!(
                read.is_some() || value.is_null(),
                "{key} in {} is {value}; write a number there, with a point for decimals",
                file.display()
            );
            Ok(read)
        };
        let (temperature, top_p, top_k) =
            (stated("temperature")?, stated("top_p")?, stated("top_k")?);
        let mut params = Params::default();
        if temperature.or(top_p).or(top_k).is_some() {
            params.temperature = temperature.unwrap_or(1.0);
            params.top_p = top_p.unwrap_or(1.0);
            params.top_k = top_k.unwrap_or_default() as usize;
        } else if let Some(recommended) = model_cards::sampling(self.model_type()) {
            params = recommended;
        }
        let samples = &self.generation_config["do_sample"];
        let says_no =
            samples.as_str().is_some_and(|word| word.trim().eq_ignore_ascii_case("false"));
        if samples == false || says_no || number(samples) == Some(0.0) {
            params.temperature = 0.0;
        }
        params.min_p = stated("min_p")?.unwrap_or(params.min_p);
        params.repetition_penalty =
            stated("repetition_penalty")?.unwrap_or(params.repetition_penalty);
        Ok(params)
    }
}

fn read_object(folder: &Path, name: &str) -> Result<Map<String, Value>> {
    let path = folder.join(name);
    if path.exists() { coli_host::json::read(&path) } else { Ok(Map::new()) }
}

/// A number, which people also write in quotes.
fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok()).filter(|x| x.is_finite())
}
