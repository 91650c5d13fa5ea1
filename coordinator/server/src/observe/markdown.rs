//! Renders the Markdown of a reply for the dashboard's chat.
//!
//! A model's text is not to be trusted. HTML, images and links that do not lead to the web are
//! shown as they were written.

use std::sync::Arc;

use anyhow::Context;
use axum::body::Body;
use axum::extract::State;
use pulldown_cmark::{Alignment, Event, HeadingLevel, Options, Parser, Tag, TagEnd, html};

use crate::body;
use crate::error::ApiError;
use crate::state::Server;

/// At worst each byte of the text becomes a node of the parser's tree and a pair of tags.
const COST_PER_BYTE: usize = 160;

/// The HTML is sent as plain text, so that a browser never shows it as a page of its own.
pub async fn render(State(server): State<Arc<Server>>, body: Body) -> Result<String, ApiError> {
    let lease = server.memory.lease();
    let bytes = body::read(body, &lease, |size| COST_PER_BYTE * size, server.config.limits).await?;
    let rendered = tokio::task::spawn_blocking(move || {
        let _held = lease;
        to_html(&String::from_utf8_lossy(&bytes))
    });
    Ok(rendered.await.context("rendering Markdown failed")?)
}

fn to_html(text: &str) -> String {
    let options = Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH;
    let mut events = Parser::new_ext(text, options).into_offset_iter();
    let safe = std::iter::from_fn(|| {
        let (event, source) = events.next()?;
        Some(match event {
            Event::Start(tag) if !is_safe(&tag) => {
                events
                    .find(|(event, range)| *event == Event::End(tag.to_end()) && *range == source);
                Event::Text(text[source].into())
            }
            Event::Html(markup) | Event::InlineHtml(markup) => Event::Text(markup),
            Event::Start(Tag::HtmlBlock) => Event::Start(Tag::Paragraph),
            Event::End(TagEnd::HtmlBlock) => Event::End(TagEnd::Paragraph),
            Event::Start(Tag::Heading { level, id, classes, attrs }) => {
                Event::Start(Tag::Heading { level: demoted(level), id, classes, attrs })
            }
            Event::End(TagEnd::Heading(level)) => Event::End(TagEnd::Heading(demoted(level))),
            // Alignment is written as inline styles, which the page's content policy forbids.
            Event::Start(Tag::Table(columns)) => {
                Event::Start(Tag::Table(vec![Alignment::None; columns.len()]))
            }
            event => event,
        })
    });
    let mut page = String::new();
    html::push_html(&mut page, safe);
    page
}

fn is_safe(tag: &Tag) -> bool {
    match tag {
        Tag::Link { dest_url, .. } => {
            ["http://", "https://"].iter().any(|web| dest_url.starts_with(web))
        }
        Tag::Image { .. } => false,
        _ => true,
    }
}

/// The page's own headings take the first two levels.
fn demoted(level: HeadingLevel) -> HeadingLevel {
    if level <= HeadingLevel::H2 { HeadingLevel::H3 } else { HeadingLevel::H4 }
}

#[cfg(test)]
mod tests {
    use super::to_html;

    #[test]
    fn markdown_becomes_html() {
        let link = r#"<a href="https://example.com/%22a"><em>x</em></a>"#;
        assert_eq!(to_html("# [*x*](https://example.com/\"a)"), format!("<h3>{link}</h3>\n"));
        assert!(to_html("|a|\n|-:|\n|1|").contains("<td>1</td>"));
    }

    #[test]
    fn html_images_and_other_links_stay_text() {
        for text in [
            "<script>alert(1)</script>",
            "a <img src=x onerror=alert(1)>",
            "![a ![b](https://example.com/b)](https://example.com/a) c",
            "[*a*](javascript:alert(1)) <javascript:alert(1)> [b](/metrics)",
        ] {
            let escaped = text.replace('<', "&lt;").replace('>', "&gt;");
            assert_eq!(to_html(text), format!("<p>{escaped}</p>\n"));
        }
    }
}
