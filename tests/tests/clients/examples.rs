//! The programs in `examples/`, each as a tenant of its own. The service's runs with its guide.

use std::process::Command;

use hotcell_e2e::{Directory, Outcome, Run, text};
use serde_json::json;

use crate::daemon;

const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples");
const GREET: &str = include_str!("../../../examples/greeter/greet.sh");
const TEST: &str = include_str!("../../../examples/greeter/test.sh");

/// A tenant's client, which has only the daemon's URL and a key.
struct User {
    url: String,
    key: String,
    cache: Directory,
}

impl User {
    fn new(tenant: &str, scope: &str) -> Self {
        let url = daemon().hotcell(&["status", "--json"]).ok().json()["url"].take();
        let key = daemon().hotcell(&["key", "create", "--tenant", tenant, "--scope", scope]);
        Self { url: text(&url), key: key.ok().out().trim().into(), cache: Directory::empty() }
    }

    fn run(&self, program: &str, arguments: &[&str]) -> Outcome {
        let mut command = Command::new(program);
        command.env("HOTCELL_URL", &self.url).env("HOTCELL_KEY", &self.key);
        command.env("XDG_CACHE_HOME", self.cache.path()).args(arguments).run()
    }

    fn example(&self, path: &str, arguments: &[&str]) -> Outcome {
        self.run(&format!("{EXAMPLES}/{path}"), arguments)
    }
}

#[test]
fn the_agent_keeps_only_the_attempt_whose_tests_pass() {
    let user = User::new("example-agent", "run");
    let agent = |repository: &str| user.example("agent/best_of_three.py", &[repository]);
    let repository = Directory::with(&[("greet.sh", GREET), ("test.sh", TEST)]);
    let said = agent(&repository.at("")).ok().out();
    assert_eq!((said.matches("failed: ").count(), said.matches("passed: ").count()), (2, 1));
    let fixed =
        Directory::with(&[("greet.sh", &GREET.replace("Helo", "Hello")), ("test.sh", TEST)]);
    assert_eq!(repository.snapshot(), fixed.snapshot());

    let hopeless = Directory::with(&[("greet.sh", GREET), ("test.sh", "exit 1")]);
    agent(&hopeless.at("")).exits(1).says("no attempt passed");
    assert_eq!(hopeless.read("greet.sh"), GREET);
    agent("/no/such").refuses(&["/no/such"]);
    let left = user.run("hotcell", &["sandbox", "list", "--all", "--json"]).ok().json();
    assert_eq!(left, json!([]));
}
