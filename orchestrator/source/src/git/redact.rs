//! Keeps the credentials in a URL out of messages.

const HIDDEN: &str = "***";
/// Shorter parts of a password occur in ordinary words too often to be hidden on their own.
const MIN_PART_BYTES: usize = 4;

/// `text` without the user information and the query of `url`. The user name goes too, since
/// tokens are often passed there.
pub(super) fn redact(text: &str, url: &str) -> String {
    let (has_scheme, rest) = url.split_once("://").map_or((false, url), |(_, rest)| (true, rest));
    // Up to the last `@`, because people paste passwords with `@` or `/` in them.
    let user_information = rest
        .rsplit_once('@')
        .map(|(before, _)| before)
        .filter(|before| before.contains(':') || (has_scheme && !before.contains('/')));
    let mut text = text.to_owned();
    if let Some(secret) = user_information {
        text = text.replace(&format!("{secret}@"), &format!("{HIDDEN}@"));
    }
    if let Some((_, query)) = rest.split_once('?').filter(|(_, query)| !query.is_empty()) {
        text = text.replace(&format!("?{query}"), &format!("?{HIDDEN}"));
    }
    // Git decodes some URLs, and may take a piece of the password for the host or the path.
    if let Some(secret) = user_information {
        let password = secret.split_once(':').map_or(secret, |(_, password)| password);
        for form in [password.to_owned(), percent_decode(password)] {
            let parts = form.split(['@', '/', ':', '?', '#']).chain([form.as_str()]).rev();
            for part in parts.filter(|part| part.len() >= MIN_PART_BYTES) {
                text = text.replace(part, HIDDEN);
            }
            text = text.replace(&format!(":{form}@"), &format!(":{HIDDEN}@"));
        }
    }
    text
}

fn percent_decode(text: &str) -> String {
    percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_hidden_and_the_rest_stays() {
        for (url, shown) in [
            ("https://me:pw@host/a", "https://***@host/a"),
            ("https://token@host/a", "https://***@host/a"),
            ("https://me:p@ss/word@host/a", "https://***@host/a"),
            ("https://host/a?key=secret", "https://host/a?***"),
            ("me:secret@host:a", "***@host:a"),
            ("git@host:a", "git@host:a"),
            ("file:///home/me@work/a", "file:///home/me@work/a"),
        ] {
            assert_eq!(redact(url, url), shown);
        }
    }

    #[test]
    fn decoded_and_split_passwords_are_hidden() {
        assert_eq!(redact("no me:a b!@host", "ssh://me:a%20b!@host/a"), "no me:***@host");
        assert_eq!(redact("no host 'second'", "https://me:first@second/x@host"), "no host '***'");
    }
}
