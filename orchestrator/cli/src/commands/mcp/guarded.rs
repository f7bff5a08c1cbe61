//! Refuses changes that would widen a model's own permissions. Only the user may apply those.

use anyhow::{Result, bail};
use hotcell_protocol::TreePath;
use hotcell_store::{Change, Item, Kind};

/// Where MCP clients and editors keep a project's servers, hooks and permissions.
const CLIENT_SETTINGS: [&str; 12] = [
    ".claude",
    ".codex",
    ".continue",
    ".cursor",
    ".gemini",
    ".idea",
    ".kiro",
    ".mcp.json",
    ".roo",
    ".vscode",
    ".windsurf",
    ".zed",
];
const MAX_RULE_BYTES: u64 = 1 << 20;

/// Fails at the first change that the model may not apply. `read` returns a file's content.
pub fn check(changes: &[Change], read: impl Fn(Item) -> Result<Vec<u8>>) -> Result<()> {
    for Change { path, before, after } in changes {
        if is_client_setting(path) {
            bail!("{path} may configure the user's client or editor");
        }
        if !path.name().eq_ignore_ascii_case(b".gitignore") {
            continue;
        }
        let rules = |side: &Option<Item>| match *side {
            Some(item) if item.size > MAX_RULE_BYTES => bail!("{path} is too large to inspect"),
            Some(item) if matches!(item.kind, Kind::File | Kind::Executable) => read(item),
            _ => Ok(Vec::new()),
        };
        if !ignores_as_much(&rules(before)?, &rules(after)?) {
            bail!("{path} could let files that it keeps private into the next sandbox");
        }
    }
    Ok(())
}

fn is_client_setting(path: &TreePath) -> bool {
    path.names()
        .any(|name| CLIENT_SETTINGS.iter().any(|it| name.eq_ignore_ascii_case(it.as_bytes())))
}

/// Returns whether all the old patterns remain, in order, and no new pattern is a negation.
fn ignores_as_much(old: &[u8], new: &[u8]) -> bool {
    let mut missing = patterns(old).peekable();
    patterns(new).all(|line| missing.next_if_eq(&line).is_some() || !line.starts_with(b"!"))
        && missing.next().is_none()
}

fn patterns(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    let lines =
        text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text).split(|&byte| byte == b'\n');
    lines.filter(|line| !line.trim_ascii().is_empty() && !line.starts_with(b"#"))
}

#[cfg(test)]
mod tests {
    use hotcell_store::Digest;

    use super::*;

    fn passes(path: &str, old: &str, new: Option<&str>) -> bool {
        let item = |text: &str| Item {
            kind: Kind::File,
            size: 1,
            digest: Digest::of_blob(text.as_bytes()),
        };
        let change = Change {
            path: TreePath::new(path).unwrap(),
            before: Some(item(old)),
            after: new.map(item),
        };
        check(&[change], |it| Ok(if it == item(old) { old } else { new.unwrap() }.into())).is_ok()
    }

    #[test]
    fn ignore_rules_may_only_grow() {
        let old = "# private\n.env*\n!.env.example\n";
        assert!(passes("a/.gitignore", old, Some("dist\n.env*\n!.env.example\n\n*.log")));
        for new in [None, Some("!.env.example\n"), Some(".env*\n!.env.example\n!.env\n")] {
            assert!(!passes("a/.gitignore", old, new), "{new:?}");
        }
        assert!(!passes(".gitignore", "", Some("\u{feff}!.env")));
    }

    #[test]
    fn a_clients_settings_are_left_to_the_user() {
        assert!(passes("src/mcp.json", "", Some("x")));
        assert!(!passes(".mcp.json", "", Some("x")) && !passes("a/.VSCode/tasks.json", "", None));
    }
}
