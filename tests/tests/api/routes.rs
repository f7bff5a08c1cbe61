//! Every route of the table that the daemon serves, tried by those who must not use it.

use hotcell_e2e::routes::{Names, Route, absent_names};
use hotcell_e2e::{digest, profile, text};
use serde_json::json;

use crate::daemon;

fn routes() -> Vec<Route> {
    hotcell_e2e::routes::own(&daemon().api())
}

#[test]
fn each_route_needs_a_key_with_its_scope() {
    let (names, scopes) = (absent_names(), ["read", "run", "admin"]);
    let keys = scopes.map(|scope| daemon().tenant("scoped", scope));
    let hosts = ["read", "run"].map(|scope| daemon().tenant("default", scope));
    let stranger = daemon().api().with_key("e2b_0123");
    for route in routes() {
        let name = format!("{} {}", route.method, route.path);
        route.call(&stranger, &names).problem(401, "unauthenticated", "key");
        let needed = scopes.iter().position(|scope| route.operation["x-scope"] == *scope).unwrap();
        let is_of_host = route.operation["x-default-tenant-only"] == true;
        // Whatever the table says, reading changes nothing.
        assert!(
            needed > 0 || route.method == "get" || route.path.starts_with("/v1/objects/"),
            "{name}"
        );
        for (rank, api) in keys.iter().enumerate() {
            let answer = route.call(api, &names);
            let is_barred = answer.text().contains("this needs a key with the scope");
            assert_eq!(
                is_barred,
                rank < needed || is_of_host,
                "{name} with {}: {}",
                scopes[rank],
                answer.text()
            );
            assert!(
                answer.status < 500 && (answer.status == 403 || !is_barred),
                "{name}: {}",
                answer.text()
            );
        }
        for api in hosts.iter().take(needed) {
            route.call(api, &names).problem(403, "forbidden", scopes[needed]);
        }
    }
    for (method, route) in [
        ("POST", "shutdown"),
        ("PUT", "tenants/scoped"),
        ("DELETE", "tenants/scoped"),
        ("GET", "/metrics"),
    ] {
        keys[2].send(method, route, "").problem(403, "forbidden", "default");
    }
    stranger.get("no/such/route").problem(401, "unauthenticated", "key");
}

#[test]
fn what_another_tenant_has_looks_like_nothing() {
    let (owner, prier) = (daemon().tenant("possessor", "admin"), daemon().tenant("prier", "admin"));
    let task = owner.finished(&owner.submit("echo private | tee secret"));
    let sandbox = owner.sandbox();
    let command = owner.start(&sandbox, "echo private | tee secret; sleep 3000");
    owner.events(&format!("{command}/events")).until("private\n");
    owner.post(&format!("{sandbox}/diffs"), json!({})).ok();
    if !profile::is_container() {
        owner.send("PUT", &format!("{sandbox}/checkpoints/saved"), "").ok();
    }
    let built = hotcell_e2e::Events::of(
        owner.request("POST", "templates").json(&json!({ "settings": { "memory_mib": 192 } })),
    )
    .finish()
    .1;
    owner
        .send(
            "PUT",
            "templates/its-template",
            json!({ "template": built["digest"], "pool": 0 }).to_string(),
        )
        .ok();
    owner.post("volumes", json!({ "name": "its-volume" })).ok();
    owner
        .send(
            "PUT",
            "services/its-service",
            hotcell_e2e::service::request("v1", json!({})).to_string(),
        )
        .ok();
    // It gets no event, since nothing here is denied.
    daemon().hotcell(&["tenant", "set", "possessor", "--allow", "127.0.0.1:1"]).ok();
    let webhook =
        owner.post("webhooks", json!({ "url": "http://127.0.0.1:1/", "events": ["denied"] })).ok();
    let last_part = |route: &str| route.rsplit('/').next().unwrap().to_owned();
    let real = Names::from([
        ("task", text(&task["task"])),
        ("sandbox", last_part(&sandbox)),
        ("command", last_part(&command)),
        ("key", text(&owner.get("keys").ok()["keys"][0]["id"])),
        ("tenant", "possessor".into()),
        ("template", "its-template".into()),
        ("volume", "its-volume".into()),
        ("service", "its-service".into()),
        ("webhook", text(&webhook["webhook"])),
        ("tree", text(&task["result"])),
        ("blob", digest("private\n")),
    ]);
    // Also for a command that is named below a sandbox of the prier's own.
    let own = prier.sandbox();
    let below_own = |names: &Names| {
        Names::from_iter(names.clone().into_iter().chain([("sandbox", last_part(&own))]))
    };

    let absent = absent_names();
    let mut seen_by_owner = 0;
    for route in routes() {
        let name = format!("{} {}", route.method, route.path);
        let mut pairs = vec![[real.clone(), absent.clone()]];
        pairs.extend(
            route.path.contains("{command}").then(|| [below_own(&real), below_own(&absent)]),
        );
        for pair in pairs {
            let [of_real, of_absent] = pair.map(|names| {
                let answer = route.call(&prier, &names);
                (
                    answer.status,
                    names.iter().fold(answer.text(), |body, (kind, name)| body.replace(name, kind)),
                )
            });
            // These name nothing, and count what is going on meanwhile.
            if ["/v1/status", "/v1/usage"].contains(&route.path.as_str())
                || (route.path == "/v1/templates" && route.method == "get")
            {
                continue;
            }
            assert_eq!(of_real, of_absent, "{name}");
        }
        if !route.path.contains('{') {
            let listing = route.call(&prier, &absent).text();
            assert!(real.values().all(|name| !listing.contains(name)), "{name}: {listing}");
        } else if route.method == "get"
            && !route.path.ends_with("events")
            && !route.path.ends_with("watch")
            && !route.path.ends_with("list")
            // It has none before it ends. `sandbox_evidence` reads one.
            && route.path != "/v1/sandboxes/{sandbox}/receipt"
            // `builds` has a real one.
            && !route.path.contains("{build}")
        {
            route.call(&owner, &real).ok();
            seen_by_owner += 1;
        }
    }
    assert!(seen_by_owner > 10);
    assert_eq!(owner.get(&command).ok()["state"], "running");
    assert_eq!(owner.get(&format!("{sandbox}/files?path=secret")).text(), "private\n");
    assert_eq!(prier.get("tenants").ok()["tenants"].as_array().unwrap().len(), 1);
    assert!(
        prier.get("audit").ok()["entries"]
            .as_array()
            .unwrap()
            .iter()
            .all(|entry| entry["tenant"] == "prier")
    );
    assert_eq!(prier.get("usage?tenant=possessor").ok()["rows"], json!([]));
    assert_eq!(prier.get("usage").ok()["rows"].as_array().unwrap().len(), 1);
    assert_eq!(prier.get("status").ok()["active_sandboxes"], 1);
    for name in ["possessor", "prier"] {
        daemon().hotcell(&["tenant", "delete", name]).ok();
    }
}
