//! A request's tools as plain functions, which are all that chat formats know.

use std::collections::HashMap;

use anyhow::Result;
use coli_text::Tool;
use serde_json::{Value, json};

use crate::content::{blocks, string};
use crate::tools;

/// The one parameter of a custom tool, which takes free text.
pub const CUSTOM_INPUT: &str = "input";

/// A tool as the client knows it.
#[derive(Clone)]
pub struct Callee {
    pub name: String,
    pub namespace: Option<String>,
    pub is_custom: bool,
}

impl Callee {
    /// The name that the model sees.
    pub fn function_name(&self) -> String {
        match &self.namespace {
            Some(namespace) => format!("{}__{}", namespace.trim_end_matches('_'), self.name),
            None => self.name.clone(),
        }
    }
}

/// The tools by the names that the model sees.
pub struct Toolbox(HashMap<String, Callee>);

impl Toolbox {
    pub fn new(callees: Vec<Callee>) -> Self {
        Self(callees.into_iter().map(|callee| (callee.function_name(), callee)).collect())
    }

    /// The tool of this name. The namespace may be left off where no other has such a tool.
    pub fn find(&self, name: &str) -> Callee {
        let mut namesakes = self.0.values().filter(|callee| callee.name == name);
        let only = || namesakes.next().filter(|_| namesakes.next().is_none());
        let unknown = || Callee { name: name.into(), namespace: None, is_custom: false };
        self.0.get(name).or_else(only).map_or_else(unknown, Callee::clone)
    }
}

/// The functions in one entry of `tools`. A tool that OpenAI's own servers would run has none.
pub fn functions(tool: Value) -> Result<Vec<(Tool, Callee)>> {
    if tool["type"] != "namespace" {
        return function(tool, None).transpose().into_iter().collect();
    }
    let namespace = string(&tool, "name")?;
    let mut members = blocks(&tool["tools"]).to_vec();
    // What a namespace says of itself is said once, by its first tool.
    if let Some(first) = members.iter_mut().find(|member| member.is_object()) {
        describe(first, tool["description"].as_str());
    }
    members.into_iter().filter_map(|tool| function(tool, Some(&namespace)).transpose()).collect()
}

fn function(mut tool: Value, namespace: Option<&str>) -> Result<Option<(Tool, Callee)>> {
    let is_custom = match tool["type"].as_str() {
        None | Some("function") => false,
        Some("custom") => true,
        Some(_) => return Ok(None),
    };
    let namespace = namespace.map(str::to_owned);
    let callee = Callee { name: string(&tool, "name")?, namespace, is_custom };
    tool["name"] = callee.function_name().into();
    if is_custom {
        let grammar = tool["format"]["definition"].as_str();
        let grammar = grammar.map(|grammar| format!("The input has this grammar:\n{grammar}"));
        describe(&mut tool, grammar.as_deref());
        let properties = json!({ CUSTOM_INPUT: { "type": "string" } });
        tool["parameters"] =
            json!({ "type": "object", "properties": properties, "required": [CUSTOM_INPUT] });
    }
    Ok(Some((tools::flat(&tool, "parameters")?, callee)))
}

/// Adds a paragraph to a tool's description.
fn describe(tool: &mut Value, more: Option<&str>) {
    let Some(more) = more else { return };
    let paragraphs: Vec<_> = tool["description"].as_str().into_iter().chain([more]).collect();
    tool["description"] = paragraphs.join("\n\n").into();
}
