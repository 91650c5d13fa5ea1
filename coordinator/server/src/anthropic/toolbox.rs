//! A request's tools, of which some are shown only where the conversation loads them.
//!
//! Claude Code adds a deferred tool to `tools` once the model has searched for it. Chat formats list
//! tools at the start of the prompt, so a longer list would cost a prefill of the whole conversation.

use std::cell::RefCell;
use std::collections::HashMap;

use anyhow::Result;
use coli_text::Tool;
use serde_json::Value;

use crate::error::ApiError;
use crate::fields::Fields;
use crate::tools;

pub struct Toolbox {
    /// Each tool, and whether it is deferred.
    tools: Vec<(Tool, bool)>,
    /// The places of the deferred tools that no block has loaded yet.
    unloaded: RefCell<HashMap<String, usize>>,
}

impl Toolbox {
    pub fn read(fields: &Fields) -> Result<Self, ApiError> {
        let mut tools: Vec<_> = fields.list("tools", tool)?.into_iter().flatten().collect();
        // A format says how to call only if it has a tool to list.
        let lists_some = tools.iter().any(|(_, is_deferred)| !is_deferred);
        tools.iter_mut().for_each(|(_, is_deferred)| *is_deferred &= lists_some);
        let deferred = tools.iter().enumerate().filter(|(_, (_, is_deferred))| *is_deferred);
        let unloaded = deferred.map(|(at, (tool, _))| (tool.name().to_owned(), at)).collect();
        Ok(Self { tools, unloaded: RefCell::new(unloaded) })
    }

    /// Puts a deferred tool's declaration in place of the first block that refers to it.
    pub fn describe_in(&self, content: &mut Value) {
        for block in content.as_array_mut().into_iter().flatten() {
            let name = match block["type"].as_str() {
                Some("tool_result") => {
                    self.describe_in(&mut block["content"]);
                    continue;
                }
                Some("tool_reference") => block["tool_name"].as_str(),
                Some("tool_addition") => block["tool"]["name"].as_str(),
                _ => None,
            };
            if let Some(at) = name.and_then(|name| self.unloaded.borrow_mut().remove(name)) {
                *block =
                    format!("This tool is now available: {}\n", self.tools[at].0.function()).into();
            }
        }
    }

    /// The tools, and how many at their end have been described in the messages.
    pub fn into_tools(self) -> (Vec<Tool>, usize) {
        let unloaded = self.unloaded.into_inner();
        let is_described = |(tool, is_deferred): &(Tool, bool)| {
            *is_deferred && !unloaded.contains_key(tool.name())
        };
        let (described, listed): (Vec<_>, Vec<_>) = self.tools.into_iter().partition(is_described);
        let count = described.len();
        (listed.into_iter().chain(described).map(|(tool, _)| tool).collect(), count)
    }
}

/// A tool of any other type is one that Anthropic's servers run or describe, and is left out.
fn tool(tool: Value) -> Result<Option<(Tool, bool)>> {
    let is_custom = tool["type"].as_str().is_none_or(|kind| kind == "custom");
    let read = || Ok((tools::flat(&tool, "input_schema")?, tool["defer_loading"] == true));
    is_custom.then(read).transpose()
}
