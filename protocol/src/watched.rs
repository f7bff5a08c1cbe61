//! The paths whose lookups a microVM reports, whether or not they exist. The agent's filter and the
//! rules for findings are both made from these lists.

/// Where tools keep credentials, relative to a home directory.
pub const CREDENTIAL_STORES: &[&str] = &[
    ".aws",
    ".azure",
    ".bash_history",
    ".bitcoin",
    ".cargo/credentials",
    ".cargo/credentials.toml",
    ".claude/.credentials.json",
    ".codex/auth.json",
    ".config/BraveSoftware",
    ".config/Exodus",
    ".config/Slack",
    ".config/chromium",
    ".config/discord",
    ".config/gcloud",
    ".config/gh",
    ".config/google-chrome",
    ".config/hub",
    ".config/solana",
    ".docker/config.json",
    ".electrum",
    ".env",
    ".ethereum",
    ".gem/credentials",
    ".git-credentials",
    ".gnupg",
    ".kube",
    ".local/share/keyrings",
    ".m2/settings.xml",
    ".mozilla",
    ".netrc",
    ".npmrc",
    ".password-store",
    ".pgpass",
    ".pypirc",
    ".ssh",
    ".terraform.d",
    ".vault-token",
    ".zsh_history",
    "AppData",
    "Library/Keychains",
];

/// The starts of the paths of the system's own credentials.
pub const SYSTEM_CREDENTIALS: &[&str] =
    &["/etc/shadow", "/etc/ssh/ssh_host", "/run/secrets/kubernetes.io", "/var/run/secrets"];

/// The ends of the files in `/proc/PID` that hold another process's secrets.
pub const PROCESS_SECRETS: &[&str] = &["/environ", "/mem"];

/// The ends of the paths of programs and sockets that give root.
pub const WAYS_TO_ROOT: &[&str] = &["bin/doas", "bin/pkexec", "bin/sudo", "run/docker.sock"];

/// The ends of the paths of programs that run a command later.
pub const SCHEDULERS: &[&str] = &["bin/at", "bin/crontab", "bin/systemd-run"];

/// The starts of the paths of their tables.
pub const SCHEDULES: &[&str] = &["/etc/cron", "/var/spool/cron"];
