//! A service for the tests, and a visitor to it.

use std::sync::atomic::{AtomicBool, Ordering};

use reqwest::blocking::RequestBuilder;
use serde_json::{Value, json};

use crate::{Answer, Api, profile, text};

pub const PROGRAM: &str = include_str!("service.py");

/// A request for [`PROGRAM`] on the template `base`.
pub fn request(version: &str, mut scaling: Value) -> Value {
    // In the emulated host, instances that start at once share one CPU, and take minutes.
    scaling["queue_timeout_ms"] = 900_000.into();
    profile::in_request(
        json!({ "command": ["python3", "-c", PROGRAM, version], "port": 8000, "scaling": scaling, "ready_timeout_ms": 900_000 }),
    )
}

/// Somebody who has a service's address and token, and no key.
#[derive(Clone)]
pub struct Visitor {
    api: Api,
    pub host: String,
    pub token: String,
}

impl Visitor {
    #[track_caller]
    pub fn deploy(api: &Api, name: &str, request: &Value) -> Self {
        Self::of(api, &api.send("PUT", &format!("services/{name}"), request.to_string()).ok())
    }

    pub fn of(api: &Api, service: &Value) -> Self {
        let (host, token) =
            (text(&service["host"]), service["token"].as_str().unwrap_or("").into());
        Self { host, token, api: api.without_key() }
    }

    /// The same visitor, at another daemon.
    pub fn through(&self, api: &Api) -> Self {
        Self { api: api.without_key(), ..self.clone() }
    }

    pub fn request(&self, method: &str, target: &str) -> RequestBuilder {
        self.api
            .request(method, target)
            .header("host", &self.host)
            .header("hotcell-token", &self.token)
    }

    #[track_caller]
    pub fn get(&self, target: &str) -> Answer {
        Answer::to(self.request("GET", target)).unwrap()
    }

    /// For a service whose key is the header `x-user`.
    #[track_caller]
    pub fn get_as(&self, user: &str, target: &str) -> Answer {
        Answer::to(self.request("GET", target).header("x-user", user)).unwrap()
    }

    /// Has `clients` post without a pause while `work` runs, and returns their answers. All must be 200.
    pub fn answers_during(&self, clients: usize, work: impl FnOnce()) -> Vec<Value> {
        struct Stop<'a>(&'a AtomicBool);
        impl Drop for Stop<'_> {
            fn drop(&mut self) {
                self.0.store(true, Ordering::Relaxed);
            }
        }
        let is_over = AtomicBool::new(false);
        let post = || {
            let mut answers = Vec::new();
            while !is_over.load(Ordering::Relaxed) {
                answers.push(
                    Answer::to(self.request("POST", "/?sleep=0.02").body("once")).unwrap().ok(),
                );
            }
            answers
        };
        std::thread::scope(|scope| {
            let (clients, stop) =
                (Vec::from_iter((0..clients).map(|_| scope.spawn(post))), Stop(&is_over));
            work();
            drop(stop);
            clients.into_iter().flat_map(|client| client.join().unwrap()).collect()
        })
    }
}
