//! Man pages and shell completions, made from the command line's own definition.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result};
use clap::{Command, CommandFactory};
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};

use crate::arguments::{Arguments, Shell};

pub fn completions(shell: Shell) -> Result<u8> {
    let shell = match shell {
        Shell::Bash => clap_complete::Shell::Bash,
        Shell::Zsh => clap_complete::Shell::Zsh,
        Shell::Fish => clap_complete::Shell::Fish,
    };
    // The generator would offer hidden commands and panic on a closed pipe, so it gets only the
    // visible commands and writes to memory.
    let whole = Arguments::command();
    let mut offered = Command::new("hotcell")
        .version(env!("CARGO_PKG_VERSION"))
        .args(whole.get_arguments())
        .subcommands(visible(&whole));
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut offered, "hotcell", &mut script);
    io::stdout().write_all(&script)?;
    Ok(0)
}

pub fn write_pages(directory: &Path) -> Result<u8> {
    let mut whole = Arguments::command().disable_help_subcommand(true);
    whole.build();
    fs::create_dir_all(directory).and_then(|()| write_from(&whole, directory)).with_context(
        || format!("choose another directory: cannot write to {}", directory.display()),
    )?;
    Ok(0)
}

fn visible(command: &Command) -> impl Iterator<Item = &Command> {
    command.get_subcommands().filter(|below| !below.is_hide_set())
}

fn write_from(command: &Command, directory: &Path) -> io::Result<()> {
    // `Man` would run the lines of the examples together, under the title EXTRA.
    let man = Man::new(command.clone().after_help(None::<&str>))
        .source(concat!("Hotcell ", env!("CARGO_PKG_VERSION")));
    let mut page = Vec::new();
    man.render(&mut page)?;
    let after_help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    let mut sections = Roff::new();
    for (title, body) in after_help.split("\n\n").filter_map(|part| part.split_once(":\n")) {
        sections.control("SH", [title.to_uppercase().as_str()]).control("nf", []);
        for line in body.lines() {
            sections.text([roman(line.trim_start())]);
        }
        sections.control("fi", []);
    }
    // Roff would typeset a bare apostrophe as a curly quote, which no shell accepts.
    page.extend(sections.to_roff().replace('\'', r"\(aq").bytes());
    fs::write(directory.join(man.get_filename()), page)?;
    visible(command).try_for_each(|below| write_from(below, directory))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_visible_command_gets_a_page_with_its_examples() {
        let directory = tempfile::tempdir().unwrap();
        write_pages(&directory.path().join("man1")).unwrap();
        let page = |name: &str| fs::read_to_string(directory.path().join("man1").join(name));
        assert!(page("hotcell.1").unwrap().contains(".SH ENVIRONMENT\n.nf\nHOTCELL_HOME "));
        let fork = page("hotcell-sandbox-fork.1").unwrap();
        assert!(fork.ends_with("EXAMPLES\n.nf\nhotcell sandbox fork SANDBOX \\-\\-count 3\n.fi\n"));
        assert!(!fork.contains("EXTRA"));
        assert!(page("hotcell-manual.1").is_err() && page("hotcell-help.1").is_err());
    }
}
