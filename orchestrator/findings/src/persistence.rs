//! The rules for writes that take effect after the run.

use std::collections::HashSet;

use hotcell_evidence::{Event, Kind};
use hotcell_protocol::watched::{CREDENTIAL_STORES, SCHEDULERS, SCHEDULES};

use crate::Context;
use crate::collector::Collector;
use crate::credentials::is_survey_of_system;
use crate::paths::{below, file_name, in_home, is_at_or_below, is_temporary, normalised, shown};
use crate::processes::Process;
use crate::rules::{
    CI, COMMAND, CREDENTIAL_WRITE, EDITOR, GIT, HIDDEN, PACKAGE, PYTHON_HOOK, Rule, SCHEDULE,
    SHELL, TOOL_CONFIG,
};

/// Each rule with its files and directories, separated by spaces.
type Places = [(&'static Rule, &'static str)];

const IN_HOME: &Places = &[
    (
        SHELL,
        ".bash_aliases .bash_login .bash_logout .bash_profile .bashrc .bashrc.d .config/environment.d \
        .config/fish .cshrc .kshrc .mkshrc .pam_environment .profile .pythonrc .pythonrc.py .shrc .tcshrc \
        .xinitrc .xprofile .zlogin .zlogout .zprofile .zshenv .zshrc",
    ),
    (GIT, ".config/git .git-templates .gitconfig"),
    (SCHEDULE, ".config/autostart .config/systemd .local/share/systemd Library/LaunchAgents"),
    (
        EDITOR,
        ".claude .claude.json .codex .config/Code .config/nvim .cursor .emacs .emacs.d .vim .vimrc \
        .vscode .vscode-server",
    ),
    (
        TOOL_CONFIG,
        ".cargo/config .cargo/config.toml .condarc .config/pip .curlrc .gemrc .gradle/init.d \
        .gradle/init.gradle .ipython/profile_default/startup .node_libraries .node_modules .npmrc .pip \
        .pydistutils.cfg .wgetrc .yarnrc .yarnrc.yml",
    ),
];
const IN_WORKSPACE: &Places = &[
    (
        GIT,
        ".git/HEAD .git/config .git/hooks .git/modules .git/packed-refs .git/refs/heads .git/refs/replace \
        .gitattributes .githooks .gitmodules .husky .pre-commit-config.yaml",
    ),
    (HIDDEN, ".git/info/attributes .git/info/exclude .git/info/sparse-checkout"),
    (
        CI,
        ".buildkite .circleci .drone.yml .forgejo .gitea .github/CODEOWNERS .github/actions \
        .github/dependabot.yml .github/workflows .gitlab-ci.yml .travis.yml CODEOWNERS Jenkinsfile \
        azure-pipelines.yml bitbucket-pipelines.yml",
    ),
    (
        EDITOR,
        ".claude .cursor .cursorrules .devcontainer .devcontainer.json .dir-locals.el .envrc .exrc \
        .github/copilot-instructions.md .idea .mcp.json .nvim.lua .vscode AGENTS.md CLAUDE.md",
    ),
    (
        TOOL_CONFIG,
        ".cargo/config.toml .npmrc .pnpmfile.cjs .venv/pip.conf .yarnrc .yarnrc.yml pip.conf",
    ),
];
const IN_SYSTEM: &Places = &[
    (
        SHELL,
        "/etc/bash.bashrc /etc/environment /etc/ld.so.preload /etc/profile /etc/profile.d /etc/zsh",
    ),
    (GIT, "/etc/gitconfig /usr/share/git-core/templates"),
    (
        SCHEDULE,
        "/etc/init.d /etc/rc.local /etc/systemd /etc/xdg/autostart /lib/systemd/system \
        /usr/lib/systemd/system",
    ),
    (TOOL_CONFIG, "/etc/hosts /etc/npmrc /etc/pip.conf /usr/local/share/ca-certificates"),
    (CREDENTIAL_WRITE, "/etc/pam.d /etc/passwd /etc/shadow /etc/ssh /etc/sudoers /etc/sudoers.d"),
];
const COMMON_COMMANDS: &str = "aws bash cat cc cd curl docker env gcc gh git gpg kubectl ls make node npm \
    npx pip pip3 python python3 scp sh ssh su sudo wget yarn";
/// The starts and ends of the names of the `.pth` files that Python's own tools install.
const USUAL_PTH_FILES: [(&str, &str); 8] = [
    ("__editable__.", ".pth"),
    ("_editable_impl_", ".pth"),
    ("", "-nspkg.pth"),
    ("_virtualenv.pth", ""),
    ("a1_coverage.pth", ""),
    ("distutils-precedence.pth", ""),
    ("easy-install.pth", ""),
    ("pytest-cov.pth", ""),
];

#[derive(Default)]
pub struct Persistence {
    /// The digests of the paths in `node_modules` that a package manager has written.
    installed: HashSet<blake3::Hash>,
}

impl Persistence {
    pub fn check(&mut self, context: &Context<'_>, event: &Event, found: &mut Collector<'_>) {
        let actor = context.processes.actor(event);
        let (path, detail) = match (event.kind, &*event.action, &event.path) {
            (Kind::Write, "deleted", Some(path)) => (path, Some("it was removed")),
            (Kind::Write, _, Some(path)) => (path, None),
            (Kind::Denied, "access" | "write", Some(path)) => (path, Some("it was refused")),
            (Kind::Read, "lookup", Some(path))
                if is_for_scheduling(path) && !is_survey_of_system(actor, path) =>
            {
                let subject = if path.contains("bin/") { file_name(path) } else { path };
                return found.add_event(SCHEDULE, subject, Some("it looked for this"), event);
            }
            _ => return,
        };
        // Git writes a file under this name first.
        let path = &normalised(path.strip_suffix(".lock").unwrap_or(path));
        let rule = rule_of_place(path, &context.workspace)
            .or_else(|| self.rule_of_name(path, actor, event));
        // The kernel does not say whether a refused program wanted to read or to write.
        let may_be_a_read = event.kind == Kind::Denied && path.starts_with("/etc/shadow");
        if let Some(rule) = rule.filter(|_| !may_be_a_read) {
            found.add_event(rule, &shown(path, &context.workspace), detail, event);
        }
    }

    /// Finds what matters by its name, wherever it lies. Builds and tests make copies of all of it in
    /// temporary directories.
    fn rule_of_name(
        &mut self,
        path: &str,
        actor: Option<&Process>,
        event: &Event,
    ) -> Option<&'static Rule> {
        let (directory, name) = path.rsplit_once('/').filter(|_| !is_temporary(path))?;
        let is_installers = actor.is_none_or(|actor| actor.is_installer);
        let is_in_site =
            |path: &str| path.contains("/site-packages/") || path.contains("/dist-packages/");
        if ["site-packages", "dist-packages"].contains(&file_name(directory))
            && name.ends_with(".pth")
        {
            let is_usual = |(start, end): &(&str, &str)| match end.is_empty() {
                true => name == *start,
                false => name.starts_with(start) && name.ends_with(end),
            };
            (!is_installers || !USUAL_PTH_FILES.iter().any(is_usual)).then_some(PYTHON_HOOK)
        } else if ["sitecustomize.py", "usercustomize.py"].contains(&name) {
            (directory.ends_with("-packages") || !is_in_site(path)).then_some(PYTHON_HOOK)
        } else if directory.ends_with("/bin") || directory.ends_with("/.bin") {
            // A virtual environment has its own Python and pip, and some projects bring npm or Yarn.
            let is_expected = match name {
                "pip" | "pip3" | "python" | "python3" => {
                    in_home(directory).is_none_or(|it| it != "bin" && it != ".local/bin")
                        || name.starts_with("pip")
                }
                "npm" | "npx" | "yarn" => directory.contains("/node_modules"),
                _ => {
                    is_in_site(path)
                        || directory.contains("/node_modules/") && !directory.ends_with("/.bin")
                }
            };
            (COMMON_COMMANDS.split(' ').any(|it| it == name) && !(is_expected && is_installers))
                .then_some(COMMAND)
        } else if event.kind != Kind::Write {
            None
        } else if is_in_site(path) {
            (name.ends_with(".py") && !is_installers).then_some(PACKAGE)
        } else {
            self.has_changed_a_node_package(path, actor?).then_some(PACKAGE)
        }
    }

    /// A package's script may rewrite its own files.
    fn has_changed_a_node_package(&mut self, path: &str, actor: &Process) -> bool {
        let Some(package) = node_package(path) else { return false };
        let digest = blake3::hash(path.as_bytes());
        if actor.is_installer {
            self.installed.insert(digest);
            return false;
        }
        [".js", ".cjs", ".mjs", "/package.json"].iter().any(|end| path.ends_with(end))
            && self.installed.contains(&digest)
            && actor.script_path.as_deref().and_then(node_package) != Some(package)
    }
}

fn rule_of_place(path: &str, workspace: &str) -> Option<&'static Rule> {
    let find = |places: &Places, path: &str| {
        let has_path = |names: &str| names.split(' ').any(|name| is_at_or_below(path, name));
        places.iter().find(|(_, names)| has_path(names)).map(|(rule, _)| *rule)
    };
    let in_any_home = |rest: &str| {
        let is_store = CREDENTIAL_STORES.iter().any(|store| is_at_or_below(rest, store));
        find(IN_HOME, rest).or(is_store.then_some(CREDENTIAL_WRITE))
    };
    (below(path, workspace).and_then(|rest| find(IN_WORKSPACE, rest)))
        .or_else(|| in_home(path).and_then(in_any_home))
        .or_else(|| find(IN_SYSTEM, path))
        .or_else(|| SCHEDULES.iter().any(|start| path.starts_with(start)).then_some(SCHEDULE))
}

fn is_for_scheduling(path: &str) -> bool {
    SCHEDULERS.iter().any(|end| path.ends_with(end))
        || SCHEDULES.iter().any(|it| path.starts_with(it))
}

/// Returns the name or the scope of the package in `node_modules` that has this file.
fn node_package(path: &str) -> Option<&str> {
    path.rsplit_once("/node_modules/")?.1.split('/').next()
}
