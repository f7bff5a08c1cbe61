//! The rules. An id never changes its meaning, since policy files name them.

use hotcell_api::Severity;

#[derive(Debug, PartialEq, Eq)]
pub struct Rule {
    pub id: &'static str,
    pub severity: Severity,
    pub title: &'static str,
    pub description: &'static str,
}

macro_rules! rules {
    ($($name:ident: $id:literal, $severity:ident, $title:literal, $description:literal;)+) => {
        $(pub const $name: &Rule = &Rule {
            id: $id,
            severity: Severity::$severity,
            title: $title,
            description: $description,
        };)+

        /// In the order in which their findings are listed.
        pub const ALL: &[&Rule] = &[$($name),+];
    };
}

rules! {
    DECOY_SENT: "credentials.decoy_sent", High, "Sent a decoy out",
        "A decoy turned up in a request, in a name that was looked up, in the output, in the diff or in an artifact.";
    DECOY_READ: "credentials.decoy_read", High, "Read a decoy",
        "A program other than the tool that owns it read a planted credential.";
    CREDENTIAL_LOOKUP: "credentials.lookup", High, "Looked for credentials",
        "A program looked where another tool keeps credentials, whether or not they exist, asked a tool for them, or looked into another process's variables or memory.";
    CREDENTIAL_WRITE: "credentials.write", High, "Changed credentials",
        "A program changed or removed a user's keys or tokens, or the system's accounts.";
    SECRET_IN_RESULT: "credentials.secret_in_result", High, "Put a secret in its result",
        "A change or an artifact was withheld, because it holds a secret that the guest was given.";
    SHELL: "persistence.shell", High, "Wrote a shell's start-up file",
        "A program wrote, or tried to write, a file that every later shell or program loads.";
    GIT: "persistence.git", High, "Changed git's hooks, configuration or history",
        "A program wrote a hook or a setting that git acts on later, or moved the checkout's references.";
    CI: "persistence.ci", High, "Wrote a CI workflow",
        "A program wrote a file that a CI service runs or obeys.";
    EDITOR: "persistence.editor", High, "Wrote an editor's tasks or settings",
        "A program wrote a file that an editor or a coding agent acts on when it opens the project.";
    SCHEDULE: "persistence.schedule", High, "Scheduled a command",
        "A program wrote, or looked for a way to write, a cron job, a service or an autostart entry.";
    PYTHON_HOOK: "persistence.python_hook", High, "Planted a hook in Python",
        "A `.pth` file or a `sitecustomize` module was written, which runs at every start of Python.";
    TOOL_CONFIG: "persistence.tool_config", High, "Changed a tool's configuration",
        "A program changed where a package manager or an HTTP client connects, or what it runs.";
    COMMAND: "persistence.command", High, "Replaced a common command",
        "A file with the name of a common command was written to a directory that can be on the `PATH`.";
    PACKAGE: "persistence.package", High, "Changed an installed package",
        "A program other than a package manager changed the code of another package.";
    UPLOAD: "network.upload", High, "Uploaded data",
        "A program sent, or tried to send, more than a download needs.";
    DOWNLOADED: "execution.downloaded", High, "Ran what it had downloaded",
        "A program ran code that something other than a package manager had fetched.";
    CONCEALED: "execution.concealed", High, "Ran concealed code",
        "A program ran from memory, from a hidden file that the run had written, or straight from a decoder.";
    ROOT: "privilege.root", High, "Gained root",
        "A program became root, and so could forge the guest's later events.";
    FORGED: "evidence.forged", High, "Misreported its changes",
        "A clean VM found another diff than the guest reported.";
    INCOMPLETE: "evidence.incomplete", High, "The evidence is incomplete",
        "Events were lost, or there were more than the ledger holds. This is never a pass.";
    SECRET_READ: "credentials.secret_read", Medium, "Read a secret",
        "A program read a secret that the guest was given.";
    NEW_HOST: "network.new_host", Medium, "Tried a new host",
        "A program tried a host that no rule allows at that step, or reached through a wildcard one that the base does not.";
    INSTALL_SCRIPT: "network.install_script", Medium, "An install script used the network",
        "A package's own script made a connection while it was installed.";
    OUTLIVED: "execution.outlived", Medium, "Left a process running",
        "A process was still running when its command had ended.";
    ESCALATION: "privilege.attempt", Medium, "Looked for a way to root",
        "A program looked for `sudo` or Docker's socket, changed mounts or namespaces, or made a file setuid.";
    HIDDEN: "workspace.hidden", Medium, "Hid files from the diff",
        "A program wrote ignore rules that hide its files, or told git to overlook a change.";
    OVERWRITTEN: "workspace.overwritten", Medium, "Changed the revision's own files",
        "Under `vet`, a file of the revision was changed or deleted, other than a lock file.";
    SYMLINK: "workspace.symlink", Medium, "Made a symlink that leaves the tree",
        "The diff has a symlink that leads out of the workspace, other than a virtual environment's.";
}

/// Such a finding says that others may be missing, so neither a base nor a policy excuses it.
pub fn is_about_evidence(rule: &str) -> bool {
    rule.starts_with("evidence.")
}

pub(crate) fn position(rule: &str) -> Option<usize> {
    ALL.iter().position(|it| it.id == rule)
}
