//! The instructions of a Dockerfile. No variable in them has been expanded yet.

/// `--NAME` or `--NAME=VALUE`.
pub type Flag = (String, Option<String>);

pub struct Dockerfile {
    /// The character that continues a line, and escapes the next one in a word.
    pub escape: char,
    pub lines: Vec<Line>,
}

pub struct Line {
    pub number: usize,
    /// The instruction as it was written, on one line.
    pub text: String,
    pub instruction: Instruction,
}

pub enum Instruction {
    From {
        flags: Vec<Flag>,
        image: String,
        name: Option<String>,
    },
    Arg(String),
    Env(String),
    Run {
        flags: Vec<Flag>,
        command: Command,
    },
    /// `COPY`, or with `is_add`, `ADD`.
    Copy {
        is_add: bool,
        flags: Vec<Flag>,
        sources: Vec<Source>,
        destination: String,
    },
    Shell(Vec<String>),
    User(String),
    Workdir(String),
    Onbuild,
    Entrypoint(Command),
    Cmd(Command),
    Expose(Vec<String>),
    /// There is no command for `NONE`.
    Healthcheck {
        flags: Vec<Flag>,
        command: Option<Command>,
    },
    /// An instruction that changes no file and no default of a command, such as `LABEL`.
    Metadata,
}

pub enum Command {
    Exec(Vec<String>),
    Shell(String),
    /// A here-document that starts with `#!`.
    Script(String),
}

pub enum Source {
    Path(String),
    HereDocument(HereDocument),
}

pub struct HereDocument {
    /// The word that ends it, which is also the name of its file.
    pub name: String,
    pub text: String,
    /// False if the name is quoted.
    pub is_expanded: bool,
}
