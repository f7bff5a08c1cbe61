//! Splits a Dockerfile into instructions.
//!
//! `parse-dockerfile` knows a here-document only as the first word of a `RUN`, and only one. So it
//! gets a text in which every `<<` is hidden, and starts again after each here-document.

use anyhow::{Context, Result, anyhow, bail};
use parse_dockerfile::{self as parser, Instruction as Parsed, UnescapedString};

use crate::expand::split_words;
use crate::instruction::{Command, Dockerfile, Flag, HereDocument, Instruction, Line, Source};
use crate::shown;

/// This has the length of `<<`, and is in no text file.
const HIDDEN: &str = "\0\0";
const MAX_HERE_DOCUMENTS: usize = 512;

/// `text` has Unix's line endings, and no NUL.
pub fn parse(text: &str) -> Result<Dockerfile> {
    let hidden = text.replace("<<", HIDDEN);
    let directives =
        hidden.lines().map_while(|line| line.trim_start().strip_prefix('#')?.split_once('='));
    let has_backtick = directives
        .into_iter()
        .any(|(name, value)| name.trim().eq_ignore_ascii_case("escape") && value.trim() == "`");
    let mut file = Dockerfile { escape: if has_backtick { '`' } else { '\\' }, lines: Vec::new() };
    let mut start = 0;
    for _ in 0..=MAX_HERE_DOCUMENTS {
        match parse_from(&mut file, &hidden, start)? {
            Some(next) => start = next,
            None => return Ok(file),
        }
    }
    bail!("it has more than {MAX_HERE_DOCUMENTS} here-documents; put their text into files")
}

/// Adds the instructions from the offset `start` on. It stops after one that has here-documents,
/// and returns where those end.
fn parse_from(file: &mut Dockerfile, whole: &str, start: usize) -> Result<Option<usize>> {
    let head = if start == 0 {
        String::new()
    } else {
        format!("# escape={}\nFROM scratch\n", file.escape)
    };
    let (text, head_lines) = (format!("{head}{}", &whole[start..]), head.lines().count());
    let lines_before = whole[..start].matches('\n').count();
    let syntax = |error: parser::Error| {
        let number = (error.line() + lines_before).saturating_sub(head_lines).max(1);
        anyhow!("line {number}: {}", shown(&reveal(&format!("{error:#}"))))
    };
    let (mut number, mut counted) = (lines_before + 1, head.len());
    for parsed in parser::parse_iter(&text).map_err(syntax)?.skip(usize::from(start > 0)) {
        let parsed = parsed.map_err(syntax)?;
        let begin = keyword_of(&parsed).map_or(counted, |keyword| keyword.span.start);
        number += text[counted..begin].matches('\n').count();
        counted = begin;
        let (joined, length) = join_lines(&text[begin..], file.escape);
        let mut rest = Rest { text: &text[begin + length..], has_documents: false };
        let instruction =
            convert(parsed, file.escape, &mut rest).with_context(|| format!("line {number}"))?;
        let summary = Vec::from_iter(joined.split_whitespace()).join(" ");
        file.lines.push(Line { number, text: reveal(&summary), instruction });
        if rest.has_documents {
            return Ok(Some(whole.len() - rest.text.len()));
        }
    }
    Ok(None)
}

fn keyword_of<'a>(parsed: &'a Parsed<'_>) -> Option<&'a parser::Keyword> {
    Some(match parsed {
        Parsed::Add(it) => &it.add,
        Parsed::Arg(it) => &it.arg,
        Parsed::Cmd(it) => &it.cmd,
        Parsed::Copy(it) => &it.copy,
        Parsed::Entrypoint(it) => &it.entrypoint,
        Parsed::Expose(it) => &it.expose,
        Parsed::Healthcheck(it) => &it.healthcheck,
        Parsed::Env(it) => &it.env,
        Parsed::From(it) => &it.from,
        Parsed::Onbuild(it) => &it.onbuild,
        Parsed::Run(it) => &it.run,
        Parsed::Shell(it) => &it.shell,
        Parsed::User(it) => &it.user,
        Parsed::Workdir(it) => &it.workdir,
        _ => return None,
    })
}

fn convert(parsed: Parsed<'_>, escape: char, rest: &mut Rest<'_>) -> Result<Instruction> {
    let words = |words: &[UnescapedString<'_>]| words.iter().map(value).collect();
    let command = |command: parser::Command<'_>| match command {
        parser::Command::Exec(argv) => Ok(Command::Exec(words(&argv.value))),
        parser::Command::Shell(script) => {
            Ok(Command::Shell(reveal(&join_lines(script.value, escape).0)))
        }
        _ => Err(anyhow!("this form of a command is not supported")),
    };
    Ok(match parsed {
        Parsed::From(it) => Instruction::From {
            flags: flags(&it.options),
            image: value(&it.image),
            name: it.as_.map(|(_, name)| name.value.to_lowercase()),
        },
        Parsed::Arg(it) => Instruction::Arg(value(&it.arguments)),
        Parsed::Env(it) => Instruction::Env(value(&it.arguments)),
        Parsed::User(it) => Instruction::User(value(&it.arguments)),
        Parsed::Workdir(it) => Instruction::Workdir(value(&it.arguments)),
        Parsed::Shell(it) => Instruction::Shell(words(&it.arguments)),
        Parsed::Add(it) => copy(true, &it.options, &it.src, &it.dest, rest)?,
        Parsed::Copy(it) => copy(false, &it.options, &it.src, &it.dest, rest)?,
        Parsed::Run(it) => Instruction::Run {
            flags: flags(&it.options),
            command: match command(it.arguments)? {
                Command::Shell(line) => shell_command(&line, rest)?,
                exec => exec,
            },
        },
        Parsed::Entrypoint(it) => Instruction::Entrypoint(command(it.arguments)?),
        Parsed::Cmd(it) => Instruction::Cmd(command(it.arguments)?),
        Parsed::Expose(it) => Instruction::Expose(words(&it.arguments)),
        Parsed::Healthcheck(it) => Instruction::Healthcheck {
            flags: flags(&it.options),
            command: match it.arguments {
                parser::HealthcheckArguments::Cmd { arguments, .. } => Some(command(arguments)?),
                _ => None,
            },
        },
        Parsed::Onbuild(_) => Instruction::Onbuild,
        _ => Instruction::Metadata,
    })
}

fn copy(
    is_add: bool,
    options: &[parser::Flag<'_>],
    sources: &[parser::Source<'_>],
    destination: &UnescapedString<'_>,
    rest: &mut Rest<'_>,
) -> Result<Instruction> {
    let sources = sources.iter().map(|source| {
        let parser::Source::Path(path) = source else {
            bail!("this kind of source is not supported")
        };
        let document = rest.take_document(&value(path))?;
        Ok(document.map_or_else(|| Source::Path(value(path)), |(it, _)| Source::HereDocument(it)))
    });
    let (sources, destination) = (sources.collect::<Result<_>>()?, value(destination));
    Ok(Instruction::Copy { is_add, flags: flags(options), sources, destination })
}

/// A here-document alone is the script. Otherwise the shell gets the line and its documents.
fn shell_command(line: &str, rest: &mut Rest<'_>) -> Result<Command> {
    let (mut words, mut script) = (split_words(line, '\\').into_iter(), line.to_owned());
    let mut documents = Vec::new();
    while let Some(word) = words.next() {
        let is_bare =
            matches!(word.trim_start_matches(|it: char| it.is_ascii_digit()), "<<" | "<<-");
        let name = is_bare.then(|| words.next()).flatten().unwrap_or_default();
        // `$((1 << 3))` is no here-document.
        let marker = if name.starts_with(|it: char| it.is_ascii_digit() || it == '$') {
            ""
        } else {
            &format!("{word}{name}")
        };
        if let Some((document, raw)) = rest.take_document(marker)? {
            script += &format!("\n{raw}{}", document.name);
            documents.push((document, marker.len()));
        }
    }
    Ok(match documents.pop() {
        Some((only, length))
            if documents.is_empty() && line.replace([' ', '\t'], "").len() == length =>
        {
            if only.text.starts_with("#!") {
                Command::Script(only.text)
            } else {
                Command::Shell(only.text)
            }
        }
        _ => Command::Shell(script),
    })
}

/// The text after an instruction.
struct Rest<'a> {
    text: &'a str,
    has_documents: bool,
}

impl Rest<'_> {
    /// If `word` starts a here-document, takes its lines. Also returns them as they were written.
    fn take_document(&mut self, word: &str) -> Result<Option<(HereDocument, String)>> {
        let marker = word.trim_start_matches(|it: char| it.is_ascii_digit()).strip_prefix("<<");
        let Some(marker) = marker.filter(|it| !it.contains('<') && !matches!(*it, "" | "-")) else {
            return Ok(None);
        };
        let tabs: &[char] = if marker.starts_with('-') { &['\t'] } else { &[] };
        let quoted = marker.strip_prefix('-').unwrap_or(marker);
        let name = quoted.replace(['"', '\'', '\\'], "");
        let (mut raw, mut text) = (String::new(), String::new());
        for line in self.text.split_inclusive('\n') {
            self.text = &self.text[line.len()..];
            let line = reveal(line);
            if line.trim_start_matches(tabs).trim_end_matches('\n') == name {
                self.has_documents = true;
                return Ok(Some((HereDocument { is_expanded: name == quoted, name, text }, raw)));
            }
            raw += &line;
            text += line.trim_start_matches(tabs);
        }
        bail!("the here-document has no end; add a line with only {}", shown(&name))
    }
}

/// Joins a line with those that continue it, without the comments and the empty lines between
/// them. Also returns how many bytes that took.
fn join_lines(text: &str, escape: char) -> (String, usize) {
    let (mut joined, mut length) = (String::new(), 0);
    for line in text.split_inclusive('\n') {
        let is_first = length == 0;
        length += line.len();
        if !is_first && line.trim_start().chars().next().is_none_or(|first| first == '#') {
            continue;
        }
        match line.trim_end_matches([' ', '\t', '\n']).strip_suffix(escape) {
            Some(start) => joined += start,
            None => return (joined + line.trim_end_matches('\n'), length),
        }
    }
    (joined, length)
}

fn flags(options: &[parser::Flag<'_>]) -> Vec<Flag> {
    options.iter().map(|flag| (value(&flag.name), flag.value.as_ref().map(value))).collect()
}

fn value(text: &UnescapedString<'_>) -> String {
    reveal(&text.value)
}

fn reveal(text: &str) -> String {
    text.replace(HIDDEN, "<<")
}
