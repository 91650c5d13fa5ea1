//! DeepSeek V4 and V4.1: `invoke` and `parameter` elements whose tags begin with `｜DSML｜`.

use anyhow::Result;

use super::arguments::{Arguments, Typing, ValueEnd};
use super::cursor::Cursor;
use super::layout::Layout;
use super::{Calls, Channel, Delimiters, PLAIN, Syntax, THINK_TAGS, low_high_or_max, rule};
use crate::conversation::Tool;
use crate::grammar::Grammar;

/// These set a tool's result apart from the user's words, and are not tokens.
pub(crate) const RESULT_TAGS: [&str; 2] = ["<tool_result>", "</tool_result>"];

/// One release's tags.
pub(crate) struct Dsml {
    /// What follows the marker in the tags of the list, of a call and of an argument.
    pub names: [&'static str; 3],
    pub syntax: Syntax,
    invoke: Delimiters,
    argument: Layout,
}

macro_rules! dsml {
    ($this:ident, $list:literal, $invoke:literal, $parameter:literal) => {
        pub(crate) static $this: Dsml = Dsml {
            names: [$list, $invoke, $parameter],
            syntax: Syntax {
                rules: &[
                    THINK_TAGS,
                    &[
                        rule(Channel::Content, concat!("<｜DSML｜", $list, ">"), Channel::Call),
                        rule(Channel::Call, concat!("</｜DSML｜", $list, ">"), Channel::Content),
                    ],
                ],
                calls: Some(Calls {
                    list: Delimiters {
                        open: concat!("<｜DSML｜", $list, ">\n"),
                        close: concat!("</｜DSML｜", $list, ">"),
                    },
                    separator: "",
                    name: Delimiters { open: concat!($invoke, " name=\""), close: "\">" },
                    read: |text| Box::pin($this.read(text)),
                    grammar: |grammar, tool| $this.grammar(grammar, tool),
                }),
                stops: &["<｜end▁of▁sentence｜>"],
                effort: low_high_or_max,
                plain_markers: &RESULT_TAGS,
                ..PLAIN
            },
            invoke: Delimiters {
                open: concat!("<｜DSML｜", $invoke, " name=\""),
                close: concat!("</｜DSML｜", $invoke, ">"),
            },
            argument: Layout {
                before_key: concat!("<｜DSML｜", $parameter, " name=\""),
                escape_key: str::to_owned,
                before_value: |kind| format!("\" string=\"{}\">", kind == "string"),
                after_value: concat!("</｜DSML｜", $parameter, ">\n"),
            },
        };
    };
}

dsml!(V4, "tool_calls", "invoke", "parameter");
dsml!(V4_1, " calls", " invoke", " parameter");

impl Dsml {
    async fn read(&self, text: &mut Cursor) -> Option<()> {
        let end = ValueEnd::marker(self.argument.after_value.trim_end());
        let tags = [self.argument.before_key, self.invoke.close];
        while text.has_more().await {
            text.until(self.invoke.open).await?;
            let mut arguments = Arguments::start(&text.until("\"").await?, text)?;
            text.before(&tags).await?;
            while text.take(self.argument.before_key).await {
                let key = text.until("\"").await?;
                let is_json = text.until(">").await?.contains("false");
                let typing = if is_json { Typing::Json } else { Typing::String };
                arguments.read(text, key, typing, end).await?;
                text.before(&tags).await?;
            }
            text.expect(self.invoke.close).await?;
            arguments.end(text);
        }
        Some(())
    }

    fn grammar(&self, grammar: &mut Grammar, tool: &Tool) -> Result<String> {
        let values = self.argument.grammar(grammar, tool)?;
        let head = format!("{}{}\">\n", self.invoke.open, tool.name());
        Ok(grammar.between(&head, &values, &format!("{}\n", self.invoke.close)))
    }
}
