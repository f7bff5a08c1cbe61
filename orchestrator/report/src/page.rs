//! The frame of the page, and what its sections share. All text that comes from a guest or a user goes
//! through [`crate::sanitise`].

use std::io::{self, Write};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use ring::digest::{SHA256, digest};

use crate::{Facts, command_line, sanitise};

pub const STYLE: &str = include_str!("style.css");

/// Returns the hash of the page's only style sheet, as a source for a content security policy.
pub fn style_source() -> String {
    format!("'sha256-{}'", BASE64_STANDARD.encode(digest(&SHA256, STYLE.as_bytes())))
}

pub struct Page<'a, W>(&'a mut W);

impl<'a, W: Write> Page<'a, W> {
    pub fn begin(target: &'a mut W, facts: &Facts) -> io::Result<Self> {
        let mut page = Self(target);
        page.put(html! {
            (DOCTYPE) (PreEscaped("<html lang=\"en\">"))
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content={ "default-src 'none'; style-src " (style_source()) "; base-uri 'none'; form-action 'none'" };
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "Hotcell " (facts.noun.to_lowercase()) " " (facts.work.id) }
                style { (PreEscaped(STYLE)) }
            }
            // In a frame, the keyboard reaches only a page that has something to focus.
            (PreEscaped("<body tabindex=\"0\">"))
            h1 { (facts.noun) " " code { (facts.work.id) } }
            @for argv in &facts.commands { pre { (sanitise(&command_line(argv))) } }
        })?;
        Ok(page)
    }

    pub fn put(&mut self, markup: Markup) -> io::Result<()> {
        self.0.write_all(markup.0.as_bytes())
    }

    pub fn section(&mut self, id: &str, title: &str, content: Markup) -> io::Result<()> {
        self.put(html! { section id=(id) { h2 { (title) } (content) } })
    }

    pub fn end(mut self) -> io::Result<()> {
        self.put(PreEscaped("</body></html>".into()))
    }
}

pub fn more(total: usize, limit: usize) -> Markup {
    html! { @if total > limit { p.dim { "and " (total - limit) " more in the ledger" } } }
}

pub fn more_uncounted(is_truncated: bool) -> Markup {
    html! { @if is_truncated { p.dim { "and more in the ledger" } } }
}
