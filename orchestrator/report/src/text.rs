//! Masks credentials and escapes control characters in a guest's text. The templates escape HTML.
//!
//! A mask must never hide what runs. So it covers only one word that looks random, with nothing in it
//! that a shell acts on, and the word's start stays.

use std::sync::LazyLock;

use hotcell_protocol::escape;
use regex::{Captures, Regex};

/// No credential that is masked is longer, other than a key's body.
const MAX_TOKEN_BYTES: usize = 256;

/// Patterns for common credentials. They catch secrets that Hotcell was not given, and so has not
/// masked already. In each, the first group stays and the second is masked.
static CREDENTIALS: LazyLock<Regex> = LazyLock::new(|| {
    let shapes = [
        r"(AKIA|ASIA)([A-Z0-9]{16})",
        r"(gh[pousr]_|github_pat_|glpat-|npm_|hf_|e2b_|dop_v1_|pypi-AgE|xox[abeprs]-|[sr]k_(?:live|test)_|(?-u:\b)sk-|AIza)([A-Za-z0-9_-]{16,})",
        r"(eyJ)([A-Za-z0-9_-]{8,}\.eyJ[A-Za-z0-9_-]{8,}\.[A-Za-z0-9_-]*)",
        r"(://[A-Za-z0-9._%+-]*:)([A-Za-z0-9._~%+=-]+)@",
        r#"((?i-u:authorization: *(?:bearer|basic|token) +|aws_secret_access_key["' ]*[=:]["' ]*))([A-Za-z0-9][A-Za-z0-9+/=_-]{15,})"#,
    ];
    Regex::new(&shapes.join("|")).expect("a test compiles them")
});
static PRIVATE_KEY: LazyLock<Regex> = LazyLock::new(|| {
    let body =
        r"(?:(?:[-+ \t\r\n]|\\n)+(?:[A-Za-z0-9+/]{40,}=*|(?:Proc-Type|DEK-Info): [A-Z0-9,-]+))+";
    Regex::new(&format!("-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----{body}"))
        .expect("a test compiles it")
});
static LINE_OF_A_KEY: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new("([A-Za-z0-9+/]{4})([A-Za-z0-9+/]{36,})").expect("a test compiles it")
});

/// Masks credentials, and escapes control characters and direction overrides. Newlines and tabs are
/// kept.
pub fn sanitise(text: &str) -> String {
    let masked = PRIVATE_KEY.replace_all(text, |key: &Captures<'_>| {
        LINE_OF_A_KEY.replace_all(&key[0], mask).into_owned()
    });
    let masked = CREDENTIALS.replace_all(&masked, mask);
    let piece = |piece: &str| {
        let text = piece.trim_end_matches(['\n', '\t']);
        escape(text.as_bytes()) + &piece[text.len()..]
    };
    masked.split_inclusive(['\n', '\t']).map(piece).collect()
}

fn mask(found: &Captures<'_>) -> String {
    let mut groups = found.iter().skip(1).flatten().map(|group| group.as_str());
    let (kept, secret) = (groups.next().unwrap_or_default(), groups.next().unwrap_or_default());
    // A password need not be random, and its place in a URL shows what it is.
    match kept.starts_with("://") || kept.ends_with("IA") || looks_random(secret) {
        true => format!("{kept}[masked]{}", &found[0][kept.len() + secret.len()..]),
        false => found[0].into(),
    }
}

/// The name of a package or a program is short, or made of short words, or has no capitals.
fn looks_random(word: &str) -> bool {
    let has = |part: &str, kind: fn(&u8) -> bool| part.as_bytes().iter().any(kind);
    let is_mixed =
        |part: &str| has(part, u8::is_ascii_lowercase) && has(part, u8::is_ascii_uppercase);
    let is_hex = |part: &str| part.len() >= 32 && part.bytes().all(|it| it.is_ascii_hexdigit());
    word.len() >= 20
        && word.split(['-', '_', '.', '/']).any(|it| it.len() >= 12 && is_mixed(it) || is_hex(it))
}

fn is_in_token(character: char) -> bool {
    character.is_ascii_alphanumeric() || "+/=._-".contains(character)
}

/// Drops the last word of a text that was cut, because half a credential matches no pattern.
pub fn without_partial_token(text: &str) -> &str {
    let end = text.trim_end_matches(is_in_token).len();
    &text[..end.max(text.len().saturating_sub(MAX_TOKEN_BYTES))]
}

/// Does the same for a text whose start was cut off.
pub fn after_partial_token(text: &str) -> &str {
    &text[(text.len() - text.trim_start_matches(is_in_token).len()).min(MAX_TOKEN_BYTES)..]
}

#[cfg(test)]
mod tests {
    use super::sanitise;

    #[test]
    fn credentials_are_masked() {
        let (key, tail) = ("PRIVATE KEY-----", "a1B2".repeat(12));
        for (text, expected) in [
            (format!("x ghp_{tail} y"), "x ghp_[masked] y".into()),
            (format!("sk-proj-{tail}"), "sk-[masked]".into()),
            (format!("AKIA{}", "A".repeat(16)), "AKIA[masked]".into()),
            ("https://me:hunter2@git.example/a".into(), "https://me:[masked]@git.example/a".into()),
            (format!("Authorization: Bearer {tail}"), "Authorization: Bearer [masked]".into()),
            (
                format!("-----BEGIN RSA {key}\n{tail}\n{tail}\nevil\n-----END RSA {key}"),
                format!(
                    "-----BEGIN RSA {key}\na1B2[masked]\na1B2[masked]\nevil\n-----END RSA {key}"
                ),
            ),
        ] {
            assert_eq!(sanitise(&text), expected);
        }
        assert!(sanitise("a\u{202e}b\u{1b}").bytes().all(|byte| byte.is_ascii_graphic()));
    }

    #[test]
    fn no_mask_hides_what_runs() {
        for code in [
            "x=a://b:;touch${IFS}ran;y=@",
            "x=a://b:$(reboot)@ a://b:`reboot`@ a://b:|reboot|@",
            "pip install sk-learn-contrib-lightning-extras",
            "pip install sk-evilpackage2024x sk-EvilPackage2024x; ./npm_installer2024stealer",
            "npm_config_user_agent_string task-with-a-very-long-name",
            "aws_secret_access_key= scripts/steal-everything",
            "# -----BEGIN PRIVATE KEY-----\n/usr/local/lib/some/long/path/to/a/program/that/runs",
        ] {
            assert_eq!(sanitise(code), code);
        }
    }
}
