//! Turns the route table into a router and an OpenAPI document.

use std::collections::HashMap;

use anyhow::Context;
use axum::http::StatusCode;
use axum::middleware::from_fn_with_state;
use axum::{Extension, Router};
use bytes::Bytes;
use hotcell_api::{Code, Problem, RunState, SandboxState};
use serde_json::{Value, json};
use utoipa::OpenApi;
use utoipa_axum::router::{OpenApiRouter, UtoipaMethodRouter};

use crate::access::{Access, authorize};
use crate::auth::authenticate;
use crate::problem::PROBLEM_JSON;
use crate::{ApiError, App, e2b, exposed, log};

#[derive(OpenApi)]
#[openapi(
    info(
        title = "Hotcell",
        description = "Runs untrusted commands on a repository in microVMs. Within /v1, routes, fields, \
            values of enumerations and kinds of events may be added; none is removed or changes its meaning.",
    ),
    components(schemas(Problem, RunState, SandboxState))
)]
struct Frame;

/// The OpenAPI document, as it is served.
#[derive(Clone, Default)]
pub struct Document(pub Bytes);

pub struct Table {
    router: OpenApiRouter<App>,
    /// Each operation's requirements, by its OpenAPI id.
    access: HashMap<String, Access>,
    e2b: e2b::Routes,
    document: Document,
}

impl Table {
    /// Creates a table that has only E2B's routes so far.
    pub(super) fn new() -> anyhow::Result<Self> {
        Ok(Self {
            router: OpenApiRouter::with_openapi(Frame::openapi()),
            access: HashMap::new(),
            e2b: e2b::Routes::complete()?,
            document: Document::default(),
        })
    }

    pub(super) fn add(
        &mut self,
        access: Access,
        routes: impl IntoIterator<Item = UtoipaMethodRouter<App>>,
    ) {
        for (schemas, paths, handlers) in routes {
            let operations = paths
                .paths
                .values()
                .flat_map(|item| [&item.get, &item.post, &item.put, &item.patch, &item.delete]);
            let ids = operations.flatten().filter_map(|operation| operation.operation_id.clone());
            self.access.extend(ids.map(|id| (id, access)));
            let guarded = handlers.route_layer(from_fn_with_state(access, authorize));
            self.router = std::mem::take(&mut self.router).routes((schemas, paths, guarded));
        }
    }

    /// Adds to the document what all operations share.
    pub(super) fn described(self) -> anyhow::Result<Self> {
        let mut document = serde_json::to_value(self.router.get_openapi())?;
        mark_unsigned(&mut document);
        document["x-e2b-routes"] = self.e2b.described().into();
        document["security"] = json!([{ "key": [] }]);
        document["components"]["securitySchemes"] =
            json!({ "key": { "type": "http", "scheme": "bearer" } });
        document["components"]["responses"]["Problem"] = json!({
            "description": "An error. With 429, `Retry-After` says when to try again.",
            "content": { PROBLEM_JSON: { "schema": { "$ref": "#/components/schemas/Problem" } } },
        });
        let components = json!({ "components": document["components"] });
        let paths = document["paths"].as_object_mut().context("the API has no paths")?;
        for (path, item) in paths {
            for operation in
                item.as_object_mut().into_iter().flat_map(|methods| methods.values_mut())
            {
                let access = operation["operationId"].as_str().and_then(|id| self.access.get(id));
                complete(
                    operation,
                    path,
                    *access.context("an operation has no guard")?,
                    &components,
                );
            }
        }
        Ok(Self { document: Document(serde_json::to_vec(&document)?.into()), ..self })
    }

    pub fn into_router(self, app: App) -> Router {
        let (router, _) = self.router.split_for_parts();
        router
            .fallback(async || {
                ApiError::from(
                    Code::NotFound.because("there is no such route; /v1/openapi.json lists them"),
                )
            })
            .method_not_allowed_fallback(async || {
                let error = Code::InvalidRequest.because("this route takes another method");
                ApiError::with_status(StatusCode::METHOD_NOT_ALLOWED, error)
            })
            .layer(Extension(self.document))
            .layer(from_fn_with_state(app.clone(), authenticate))
            .layer(axum::middleware::from_fn(crate::dashboard::serve))
            .merge(self.e2b.into_router(&app))
            .layer(Extension(app.clone()))
            .layer(from_fn_with_state(app.clone(), log::observe))
            .layer(from_fn_with_state(app.clone(), exposed::divert))
            .layer(from_fn_with_state(app.clone(), crate::fleet::relay))
            .layer(from_fn_with_state(app.clone(), crate::front_door::divert))
            .with_state(app)
    }
}

fn complete(operation: &mut Value, path: &str, access: Access, components: &Value) {
    operation["tags"] = json!([path.trim_start_matches("/v1").split('/').nth(1)]);
    access.describe(operation);
    for class in ["4XX", "5XX"] {
        operation["responses"][class] = json!({ "$ref": "#/components/responses/Problem" });
    }
    if let Some(body) = operation.get_mut("requestBody") {
        let reference =
            body.pointer("/content/application~1json/schema/$ref").and_then(Value::as_str);
        let schema =
            reference.and_then(|reference| components.pointer(reference.trim_start_matches('#')));
        body["required"] = schema.is_some_and(|schema| schema.get("required").is_some()).into();
    }
}

/// Marks unsigned integers as such. The generator declares them signed, which halves their range.
fn mark_unsigned(value: &mut Value) {
    if let Some(format @ ("int32" | "int64")) = value["format"].as_str()
        && value["minimum"].is_u64()
    {
        value["format"] = format!("u{format}").into();
    }
    match value {
        Value::Array(items) => items.iter_mut().for_each(mark_unsigned),
        Value::Object(fields) => fields.values_mut().for_each(mark_unsigned),
        _ => {}
    }
}
