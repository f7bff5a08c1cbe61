//! E2B's routes, each with what it demands of its caller.

use axum::Router;
use axum::handler::Handler;
use axum::http::Method;
use axum::middleware::from_fn_with_state;
use axum::routing::{MethodFilter, any, on};
use serde_json::{Value, json};

use super::control::refuse;
use crate::App;
use crate::access::{Access, authorize};

#[derive(Default)]
pub struct Table {
    router: Router<App>,
    /// The routes' entries for the OpenAPI document.
    pub described: Vec<Value>,
}

impl Table {
    pub fn add<T: 'static>(
        &mut self,
        access: Access,
        method: Method,
        path: &str,
        handler: impl Handler<T, App>,
    ) -> anyhow::Result<()> {
        let mut described = json!({ "method": method.as_str(), "path": path });
        access.describe(&mut described);
        self.described.push(described);
        let guarded = on(MethodFilter::try_from(method)?, handler)
            .route_layer(from_fn_with_state(access, authorize));
        self.router = std::mem::take(&mut self.router).route(path, guarded);
        Ok(())
    }

    /// Builds the router. Other methods, and the paths in `lacks`, get a "not supported" error.
    pub fn into_router(self, lacks: &[&str]) -> Router<App> {
        let router = self.router.method_not_allowed_fallback(refuse);
        lacks.iter().fold(router, |router, path| router.route(path, any(refuse)))
    }
}
