//! Masks credentials and escapes control characters in a task's text. The templates escape HTML.

use std::sync::LazyLock;

use hotcell_protocol::escape;
use regex::{Captures, Regex};

/// Patterns for common credentials. They catch secrets that Hotcell was not given, and so has not
/// masked already.
static CREDENTIALS: LazyLock<Regex> = LazyLock::new(|| {
    let shapes = [
        // Only base64 counts as a key's body, or a task could hide the rest of its diff behind a
        // header.
        r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?:(?:[-+ \t\r\n]|\\n)+(?:[A-Za-z0-9+/]{40,}=*|(?:Proc-Type|DEK-Info): [A-Z0-9,-]+))*(?:(?:[-+ \t\r\n]|\\n)+[A-Za-z0-9+/=]*(?:[-+ \t\r\n]|\\n)*-----END [A-Z ]*-----)?",
        r"(?:AKIA|ASIA)[A-Z0-9]{16}",
        r"(?:gh[pousr]_|github_pat_|glpat-|npm_|hf_|e2b_|dop_v1_)[A-Za-z0-9_-]*[A-Za-z0-9]{20}[A-Za-z0-9_-]*",
        r"glpat-[A-Za-z0-9_-]{20,}",
        r"pypi-AgE[A-Za-z0-9_-]{20,}",
        r"xox[abeprs]-[A-Za-z0-9-]{10,}",
        r"[sr]k_(?:live|test)_[A-Za-z0-9]{16,}",
        r"(?-u:\b)sk-[A-Za-z0-9_-]{20,}",
        r"AIza[A-Za-z0-9_-]{35}",
        r"eyJ[A-Za-z0-9_-]{8,}\.eyJ[A-Za-z0-9_-]{8,}\.[A-Za-z0-9_-]*",
        r#"(://[^/ \t\n:@]*:)[^/ \t\n@'"]+(@)"#,
        r#"((?i-u:authorization: *(?:bearer|basic|token) +|aws_secret_access_key["' ]*[=:]["' ]*))[A-Za-z0-9+/=._-]{8,}"#,
    ];
    Regex::new(&shapes.join("|")).expect("a test compiles them")
});

/// Masks credentials, and escapes control characters and direction overrides. Newlines and tabs are
/// kept.
pub fn sanitise(text: &str) -> String {
    let masked = CREDENTIALS.replace_all(text, |found: &Captures<'_>| {
        let kept = |group| found.get(group).map_or("", |kept| kept.as_str());
        format!("{}{}[masked]{}", kept(1), kept(3), kept(2))
    });
    let piece = |piece: &str| {
        let text = piece.trim_end_matches(['\n', '\t']);
        escape(text.as_bytes()) + &piece[text.len()..]
    };
    masked.split_inclusive(['\n', '\t']).map(piece).collect()
}

#[cfg(test)]
mod tests {
    use super::sanitise;

    #[test]
    fn credentials_are_masked_and_ordinary_words_are_not() {
        let (key, tail) = ("PRIVATE KEY-----", "a1B2".repeat(9));
        for (text, expected) in [
            (format!("x ghp_{tail} y"), "x [masked] y"),
            (format!("AKIA{}", "A".repeat(16)), "[masked]"),
            (format!("https://me:{tail}@git.example/a"), "https://me:[masked]@git.example/a"),
            (format!("Authorization: Bearer {tail}"), "Authorization: Bearer [masked]"),
            (
                format!("+-----BEGIN RSA {key}\n+{tail}\n+-----END RSA {key}\n+next"),
                "+[masked]\n+next",
            ),
            (format!("+-----BEGIN {key}\n+{tail}{tail}\n+evil()"), "+[masked]\n+evil()"),
            (
                "npm_config_user_agent_string task-with-a-very-long-name".into(),
                "npm_config_user_agent_string task-with-a-very-long-name",
            ),
        ] {
            assert_eq!(sanitise(&text), expected);
        }
        assert!(sanitise("a\u{202e}b\u{1b}").bytes().all(|byte| byte.is_ascii_graphic()));
    }
}
