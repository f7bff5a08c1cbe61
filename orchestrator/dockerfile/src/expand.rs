//! Quotes, escapes and variables, as Docker treats them in every instruction but `RUN`.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::str::Chars;

use anyhow::{Context, Result, bail, ensure};
use hotcell_copy::matches;

use crate::shown;

pub type Variables = BTreeMap<String, String>;

const MAX_NESTING: usize = 32;
/// Each variable can double the one before it, so the result needs a limit of its own.
const MAX_BYTES: usize = 2 << 20;
/// Matching a pattern tries every part of a value.
const MAX_MATCHED_BYTES: usize = 2048;

#[derive(Clone, Copy)]
pub struct Expander<'a> {
    pub variables: &'a Variables,
    pub escape: char,
}

struct Cursor<'a> {
    expander: Expander<'a>,
    rest: Peekable<Chars<'a>>,
    has_quotes: bool,
    depth: usize,
}

/// Splits text at the blanks that are neither quoted nor escaped. The words keep their quotes.
pub fn split_words(text: &str, escape: char) -> Vec<&str> {
    let (mut quote, mut is_escaped) = (None, false);
    let is_blank = |next: char| {
        let was_escaped = std::mem::replace(&mut is_escaped, false);
        match (next, quote) {
            _ if was_escaped => {}
            _ if next == escape && quote != Some('\'') => is_escaped = true,
            ('"' | '\'', None) => quote = Some(next),
            (_, Some(open)) if next == open => quote = None,
            _ => return quote.is_none() && next.is_whitespace(),
        }
        false
    };
    text.split(is_blank).filter(|word| !word.is_empty()).collect()
}

impl<'a> Expander<'a> {
    pub fn word(self, text: &'a str) -> Result<String> {
        Cursor { expander: self, rest: text.chars().peekable(), has_quotes: true, depth: 0 }
            .until(&[])
    }

    /// In a here-document, quotes are ordinary characters.
    pub fn document(self, text: &'a str) -> Result<String> {
        let expander = Self { escape: '\\', ..self };
        Cursor { expander, rest: text.chars().peekable(), has_quotes: false, depth: 0 }.until(&[])
    }
}

impl Cursor<'_> {
    /// Expands up to one of `stops`, which it leaves unread.
    fn until(&mut self, stops: &[char]) -> Result<String> {
        let mut text = String::new();
        while let Some(next) = self.rest.next_if(|next| !stops.contains(next)) {
            match next {
                '$' => text += &self.variable()?,
                '\'' | '"' if self.has_quotes => self.quoted(next, &mut text)?,
                _ if next == self.expander.escape => text.extend(self.rest.next()),
                _ => text.push(next),
            }
            ensure!(text.len() <= MAX_BYTES, "it expands to more than 2 MiB");
        }
        Ok(text)
    }

    fn quoted(&mut self, quote: char, text: &mut String) -> Result<()> {
        let escape = self.expander.escape;
        while text.len() <= MAX_BYTES {
            match self.rest.next().with_context(|| format!("a {quote} is not closed"))? {
                next if next == quote => break,
                next if quote == '\'' => text.push(next),
                '$' => *text += &self.variable()?,
                next if next == escape => {
                    text.push(
                        self.rest.next_if(|it| ['"', '$', escape].contains(it)).unwrap_or(escape),
                    );
                }
                next => text.push(next),
            }
        }
        Ok(())
    }

    /// Expands what follows a `$`.
    fn variable(&mut self) -> Result<String> {
        let has_braces = self.rest.next_if_eq(&'{').is_some();
        let name = self.name();
        let value = self.expander.variables.get(&name).cloned();
        if !has_braces {
            return Ok(if name.is_empty() { "$".into() } else { value.unwrap_or_default() });
        }
        self.depth += 1;
        ensure!(
            !name.is_empty() && self.depth <= MAX_NESTING,
            "a ${{ needs the name of a variable"
        );
        let expanded = self.modify(&name, value)?;
        self.depth -= 1;
        self.rest.next_if_eq(&'}').context("a ${ is not closed")?;
        Ok(expanded)
    }

    fn name(&mut self) -> String {
        if let Some(special) = self.rest.next_if(|next| "@*#?-$!".contains(*next)) {
            return special.into();
        }
        let is_number = self.rest.peek().is_some_and(char::is_ascii_digit);
        let fits = |it: &char| {
            if is_number { it.is_ascii_digit() } else { it.is_alphanumeric() || *it == '_' }
        };
        std::iter::from_fn(|| self.rest.next_if(fits)).collect()
    }

    /// Applies what follows the name in `${NAME…}`.
    fn modify(&mut self, name: &str, value: Option<String>) -> Result<String> {
        let has_colon = self.rest.next_if_eq(&':').is_some();
        let Some(operator) = self.rest.next_if(|next| *next != '}' || has_colon) else {
            return Ok(value.unwrap_or_default());
        };
        let set = value.clone().filter(|value| !(has_colon && value.is_empty()));
        let value = value.unwrap_or_default();
        match operator {
            '-' => self.until(&['}']).map(|default| set.unwrap_or(default)),
            '+' => self.until(&['}']).map(|other| set.map_or(String::new(), |_| other)),
            '?' => {
                let message = shown(&self.until(&['}'])?);
                set.with_context(|| {
                    format!("{name} is not set ({message}); give --build-arg {name}=VALUE")
                })
            }
            '#' | '%' | '/' if !has_colon => {
                ensure!(
                    value.len() <= MAX_MATCHED_BYTES,
                    "{name} is too long to match a pattern in"
                );
                let is_doubled = self.rest.next_if_eq(&operator).is_some();
                if operator != '/' {
                    return Ok(
                        trim(&value, &self.until(&['}'])?, operator == '#', is_doubled).into()
                    );
                }
                let pattern = self.until(&['/', '}'])?;
                self.rest.next_if_eq(&'/');
                Ok(replace(&value, &pattern, &self.until(&['}'])?, is_doubled))
            }
            _ => bail!("this form of ${{{name}…}} is not supported"),
        }
    }
}

fn boundaries(text: &str) -> impl DoubleEndedIterator<Item = usize> {
    text.char_indices().map(|(at, _)| at).chain([text.len()])
}

fn trim<'a>(value: &'a str, pattern: &str, is_prefix: bool, is_longest: bool) -> &'a str {
    let splits = boundaries(value).map(|at| value.split_at(at));
    let splits = splits.map(|(start, end)| if is_prefix { (start, end) } else { (end, start) });
    let mut kept = splits.filter(|(cut, _)| matches(pattern, cut.as_bytes(), false)).map(|it| it.1);
    if is_prefix == is_longest { kept.next_back() } else { kept.next() }.unwrap_or(value)
}

fn replace(mut value: &str, pattern: &str, with: &str, is_global: bool) -> String {
    let mut text = String::new();
    while let Some(first) = value.chars().next() {
        let fits = |end: &usize| *end > 0 && matches(pattern, &value.as_bytes()[..*end], false);
        match boundaries(value).rfind(fits) {
            Some(end) if is_global && text.len() <= MAX_BYTES => {
                (text, value) = (text + with, &value[end..])
            }
            Some(end) => return text + with + &value[end..],
            None => {
                text.push(first);
                value = &value[first.len_utf8()..];
            }
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_expand_as_a_shell_would_expand_them() {
        let variables =
            [("A", "x.tar.gz"), ("EMPTY", "")].map(|(name, it)| (name.into(), it.into()));
        let expander = Expander { variables: &variables.into(), escape: '\\' };
        let words = r#"$A/b ${A}b $Ab '$A' "$A\$A\n'" \$A a$ ${NO:-d} ${EMPTY:-$A} ${EMPTY-d} ${A:+"y z"}
            ${NO+y} ${EMPTY+y} ${A#*.} ${A##*.} ${A%.*} ${A%%.*} ${A/./-} ${A//./} ${A/t*} ${A:?}"#;
        for word in split_words(words, '\\') {
            let script = format!("A=x.tar.gz EMPTY=; printf %s {word}");
            let judged = std::process::Command::new("bash").args(["-c", &script]).output().unwrap();
            assert_eq!(expander.word(word).unwrap().as_bytes(), judged.stdout, "{word}");
        }
        for word in ["${A", "'a", "\"a", "${}", "${NO:?}", "${EMPTY:?}", "${A:1}", "${A:}"] {
            assert!(expander.word(word).is_err(), "{word}");
        }
    }
}
