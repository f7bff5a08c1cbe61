//! The value of `--chmod`.

use std::str::FromStr;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Chmod {
    Octal(u16),
    Symbolic(Vec<Clause>),
}

/// One part of a symbolic mode, such as `go-w`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Clause {
    whom: u16,
    operator: char,
    permissions: String,
}

impl Chmod {
    pub fn apply(&self, mode: u16, is_directory: bool) -> u16 {
        let clauses = match self {
            Self::Octal(mode) => return *mode,
            Self::Symbolic(clauses) => clauses,
        };
        clauses.iter().fold(mode, |mode, Clause { whom, operator, permissions }| {
            let bits = permissions.chars().fold(0, |bits, letter| {
                bits | match letter {
                    'r' => 0o444,
                    'w' => 0o222,
                    'X' if !is_directory && mode & 0o111 == 0 => 0,
                    _ => 0o111,
                }
            });
            match operator {
                '+' => mode | bits & whom,
                '-' => mode & !(bits & whom),
                _ => mode & !whom | bits & whom,
            }
        })
    }
}

impl FromStr for Chmod {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let clause = |text: &str| {
            let (whom, rest) = text.split_at(text.find(['+', '-', '='])?);
            let whom = whom.chars().try_fold(0, |whom, letter| {
                Some(whom | [0o700, 0o70, 0o7, 0o777][("ugoa").find(letter)?])
            })?;
            let (operator, permissions) = (rest.chars().next()?, &rest[1..]);
            permissions.chars().all(|letter| "rwxX".contains(letter)).then(|| Clause {
                whom: if whom == 0 { 0o777 } else { whom },
                operator,
                permissions: permissions.into(),
            })
        };
        match u16::from_str_radix(text, 8) {
            Ok(mode @ ..=0o7777) => Ok(Self::Octal(mode)),
            _ => (text.split(',').map(clause).collect::<Option<_>>().map(Self::Symbolic))
                .ok_or("write a mode such as 644, or u+x,go-w"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn modes_mean_what_they_mean_to_chmod() {
        for (text, file, directory) in [
            ("0750", 0o750, 0o750),
            ("+x", 0o751, 0o751),
            ("u=rwX,go=rX", 0o644, 0o755),
            ("g-r,o+w", 0o602, 0o602),
        ] {
            let chmod: Chmod = text.parse().unwrap();
            assert_eq!((chmod.apply(0o640, false), chmod.apply(0o640, true)), (file, directory));
        }
        for text in ["", "888", "17777", "u+q", "z+x", "é+x"] {
            assert!(text.parse::<Chmod>().is_err(), "{text}");
        }
    }
}
