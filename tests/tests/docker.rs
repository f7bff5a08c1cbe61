//! Docker in a microVM, with images from the tests' own server.

use hotcell_e2e::internet::{Internet, Web};
use hotcell_e2e::{Instance, Run, changes, denials, find};
use serde_json::json;

const COMPOSE: &str = r#"
services:
  database:
    image: web.test/database
  application:
    image: web.test/database
    depends_on: [database]
    ports: ["8000:80"]
    volumes: [".:/project"]
    command: sh /project/application
"#;
const APPLICATION: &str = "until redis-cli -h database incr visits | grep -x 1 > /project/visits; do sleep 1; done
    wget -qO /project/fetched http://api.test/text; wget -q http://files.cdn.test/text; rm /project/old
    exec httpd -f -h /project";

#[test]
fn compose_runs_an_application_with_its_database_and_their_changes_are_in_the_diff() {
    let (internet, instance) = (
        Internet::start(),
        Instance::new("docker", "[templates.base]\npool = 0\nmemory = '1 GiB'\nworking_set = 0"),
    );
    let layer = Web::layer_of(&["redis-check-rdb", "redis-cli"]);
    let server =
        "cp /bin/redis-check-rdb /tmp/redis-server; exec /tmp/redis-server --protected-mode no";
    internet.web.publish_image("database", &[&layer], json!({ "Cmd": ["sh", "-c", server] }));
    internet.web.files.write("text", "from outside\n");
    internet.up(&instance);
    let repository = internet.trusting();
    [("compose.yaml", COMPOSE), ("application", APPLICATION), ("old", "")]
        .into_iter()
        .for_each(|(name, text)| repository.write(name, text));

    let id = instance.sandbox(
        &repository,
        &["--template", "docker", "--allow", "web.test", "--allow", "api.test"],
    );
    let sh = |script: &str| instance.exec(&id, &["--json"], script).run().ok().json();
    // The daemon was running before the sandbox had its workspace.
    assert_eq!(
        sh("docker info --format '{{.Driver}} {{.CgroupVersion}}'")["stdout"],
        "overlay2 2\n"
    );
    let served = sh("install -D ca.pem /etc/docker/certs.d/web.test/ca.crt && docker compose up --detach >&2 || exit
        curl -fsS --retry 100 --retry-all-errors --retry-delay 3 localhost:8000/visits");
    assert_eq!(served["stdout"], "1\n");
    assert!(denials(&served).iter().any(|it| it.starts_with("files.cdn.test")), "{served}");
    find(&instance.ledger(&id), json!({ "kind": "network", "host": "web.test" }));
    let diff = instance.hotcell(&["sandbox", "diff", "--json", &id]).ok().json();
    assert_eq!(changes(&diff), ["added fetched", "deleted old", "added visits"]);

    // Its images are among the files that a cold resume keeps.
    for step in [&["pause"][..], &["resume", "--cold"]] {
        instance.hotcell(&[&["sandbox"], step, &[&id]].concat()).ok();
    }
    let script = "docker run --rm --pull never --volume $PWD:/project web.test/database cat /project/fetched";
    assert_eq!(sh(script)["stdout"], "from outside\n");
}
