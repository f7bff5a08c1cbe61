//! The daemon's routes, read from its OpenAPI document, and a request for each. New routes are
//! covered automatically, but a new kind of parameter or body panics until it gets a value here.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::{Answer, Api, digest, profile, text};

pub struct Route {
    /// The HTTP method, in lower case.
    pub method: String,
    pub path: String,
    pub operation: Value,
}

/// Returns the routes of Hotcell's own API, without E2B's.
pub fn own(api: &Api) -> Vec<Route> {
    let (document, mut routes) = (api.get("openapi.json").ok(), Vec::new());
    for (path, item) in document["paths"].as_object().unwrap() {
        for (method, operation) in item.as_object().unwrap() {
            routes.push(Route {
                method: method.clone(),
                path: path.clone(),
                operation: operation.clone(),
            });
        }
    }
    assert!(routes.len() > 50);
    routes
}

pub fn of_e2b(api: &Api) -> Vec<Route> {
    let route = |operation: &Value| Route {
        method: text(&operation["method"]).to_lowercase(),
        path: text(&operation["path"]),
        operation: operation.clone(),
    };
    let document = api.get("openapi.json").ok();
    let routes: Vec<_> = document["x-e2b-routes"].as_array().unwrap().iter().map(route).collect();
    assert!(routes.len() > 30);
    routes
}

/// A value for each kind of thing that a request can name.
pub type Names = BTreeMap<&'static str, String>;

pub fn absent_names() -> Names {
    let id = |kind| format!("{kind}0123456789abcdef");
    let ids = [
        ("task", id('t')),
        ("sandbox", id('s')),
        ("command", id('c')),
        ("key", id('k')),
        ("webhook", id('w')),
    ];
    let others = [
        ("tenant", "nobody-has-it".into()),
        ("template", "nobodys".into()),
        ("volume", "no-ones".into()),
        ("service", "none-such".into()),
        ("tree", digest("no tree")),
        ("blob", digest("no blob")),
    ];
    ids.into_iter().chain(others).collect()
}

impl Route {
    pub fn name(&self) -> String {
        format!("{} {}", self.method, self.path)
    }

    /// Whether it is one of E2B's routes into a sandbox, which take an access token and no key.
    pub fn is_inside_a_sandbox(&self) -> bool {
        ["/files", "/health", "/process.", "/filesystem."]
            .iter()
            .any(|it| self.path.starts_with(it))
    }

    /// Calls the route, with `names` filled into its path, query and body.
    pub fn call(&self, api: &Api, names: &Names) -> Answer {
        let query = format!("path=secret&base={}&tenant={}", names["tree"], names["tenant"]);
        let target = format!("{}?{query}", self.target(names));
        api.send(&self.method, &target, self.body(names).to_string())
    }

    pub fn target(&self, names: &Names) -> String {
        let value = |parameter: &str| match parameter {
            "{digest}" => names[if self.path.contains("blobs") { "blob" } else { "tree" }].clone(),
            "{stream}" => "stdout".into(),
            "{diff}" => "1".into(),
            "{host}" | "{hash}" => "absent".into(),
            "{build}" => "b0123456789abcdef".into(),
            "{port}" => "8000".into(),
            "{checkpoint}" => "saved".into(),
            _ if parameter.starts_with('{') => names[parameter.trim_matches(['{', '}'])].clone(),
            literal => literal.into(),
        };
        self.path.split('/').map(value).collect::<Vec<_>>().join("/")
    }

    /// Returns a body for the route. It claims the trust `names["trust"]`, or else `external`.
    pub fn body(&self, names: &Names) -> Value {
        let trust = names.get("trust").map_or("external", String::as_str);
        let command = json!({ "argv": ["true"] });
        let sandbox =
            json!({ "base": names.get("base").unwrap_or(&names["tree"]), "trust": trust });
        let task = profile::in_request(json!({ "command": command, "sandbox": sandbox }));
        let schema = self.operation.pointer("/requestBody/content/application~1json/schema/$ref");
        match schema.and_then(|schema| schema.as_str()?.rsplit('/').next()) {
            None
            | Some(
                "GcRequest" | "SandboxUpdate" | "ShutdownRequest" | "TenantRequest" | "SaveRequest"
                | "ResumeRequest" | "ForkRequest" | "ExposeRequest" | "ReplayRequest"
                | "DrainRequest" | "RollbackRequest" | "BundleRequest",
            ) => json!({}),
            Some("RotateRequest") => json!({ "key": "receipts" }),
            Some("TaskRequest") => task,
            Some("BareExecRequest") => {
                json!({ "task": task, "runs": 1 })
            }
            Some("SandboxRequest") => json!({ "sandbox": task["sandbox"] }),
            Some("TemplateRequest") => json!({ "parent": names["template"] }),
            Some("NameRequest") => json!({ "template": names["template"] }),
            Some("Signature") => json!({ "public_key": "", "signature_base64": "" }),
            Some("CommandSpec") => command,
            Some("DigestList") => json!({ "digests": [names["blob"], names["tree"]] }),
            Some("KeyRequest") => json!({ "tenant": names["tenant"], "trust": trust }),
            Some("NetworkUpdate") => json!({ "allow": [] }),
            Some("SignalRequest") => json!({ "signal": "SIGKILL" }),
            Some("TerminalSize") => json!({ "columns": 1, "rows": 1 }),
            Some("SyncRequest") => json!({ "base": sandbox["base"] }),
            // These are refused as invalid, so that nothing is made and nothing is contacted.
            Some("VolumeRequest") => json!({ "name": "!", "trust": trust }),
            Some("ServiceRequest") => {
                json!({ "sandbox": { "trust": trust }, "scaling": { "mode": "key" } })
            }
            Some("GitImport") => json!({ "url": "none", "trust": trust }),
            Some("WebhookRequest") => json!({ "url": "none" }),
            Some("JsonPath") => json!({ "path": "elsewhere" }),
            Some(other) => panic!("give {other} a value"),
        }
    }
}
