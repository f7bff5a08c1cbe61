//! Tenants, keys and the audit log. An operator can access all tenants, and others only their own.

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::{Extension, Json};
use hotcell_api::{
    AuditPage, Key, KeyPage, KeyRequest, NewKey, TenantPage, TenantReport, TenantRequest,
};
use hotcell_tenant::Caller;
use serde::Deserialize;
use utoipa::IntoParams;

use super::{Page, Reply};
use crate::extract::{JsonBody, Path, Query};
use crate::{ApiError, App};

/// Create an API key. Its secret is shown only in this answer.
#[utoipa::path(post, path = "/v1/keys", request_body = KeyRequest, responses((status = CREATED, body = NewKey)))]
pub async fn create_key(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    JsonBody(request): JsonBody<KeyRequest>,
) -> Result<impl IntoResponse, ApiError> {
    let key = app.engine.tenants.create_key(&caller, request).await?;
    Ok((StatusCode::CREATED, [(header::CACHE_CONTROL, "no-store")], Json(key)))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct OfTenant {
    tenant: Option<String>,
}

/// Keys, newest first, without their secrets.
#[utoipa::path(get, path = "/v1/keys", params(Page, OfTenant), responses((status = OK, body = KeyPage)))]
pub async fn list_keys(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Query(page): Query<Page>,
    Query(filter): Query<OfTenant>,
) -> Reply<KeyPage> {
    Ok(Json(app.engine.tenants.keys(&caller, filter.tenant, page.paging()?).await?))
}

/// Revoke a key by its id. Its open requests end too.
#[utoipa::path(post, path = "/v1/keys/{key}/revoke", params(("key" = String, Path)), responses((status = OK, body = Key)))]
pub async fn revoke_key(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
) -> Reply<Key> {
    Ok(Json(app.engine.tenants.revoke_key(&caller, id).await?))
}

/// Tenants, newest first.
#[utoipa::path(get, path = "/v1/tenants", params(Page), responses((status = OK, body = TenantPage)))]
pub async fn list_tenants(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Query(page): Query<Page>,
) -> Reply<TenantPage> {
    Ok(Json(app.engine.tenants.tenants(&caller, page.paging()?).await?))
}

/// One tenant, with its quota and its usage.
#[utoipa::path(
    get, path = "/v1/tenants/{tenant}", params(("tenant" = String, Path)),
    responses((status = OK, body = TenantReport)),
)]
pub async fn get_tenant(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
) -> Reply<TenantReport> {
    Ok(Json(app.engine.tenants.tenant(&caller, &name)?))
}

/// Set a tenant's quota, network ceiling, profile floor and waived risk signals. A tenant that does
/// not exist is created.
#[utoipa::path(
    put, path = "/v1/tenants/{tenant}", params(("tenant" = String, Path)), request_body = TenantRequest,
    responses((status = OK, body = TenantReport)),
)]
pub async fn set_tenant(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
    JsonBody(request): JsonBody<TenantRequest>,
) -> Reply<TenantReport> {
    Ok(Json(app.engine.tenants.set_tenant(&caller, name, request).await?))
}

/// Delete a tenant with its keys, guests and data. Its entries in the audit log stay.
#[utoipa::path(delete, path = "/v1/tenants/{tenant}", params(("tenant" = String, Path)), responses((status = NO_CONTENT)))]
pub async fn delete_tenant(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
) -> Result<StatusCode, ApiError> {
    app.engine.tenants.delete_tenant(&caller, name).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// The audit log of administrators' actions, newest first.
#[utoipa::path(get, path = "/v1/audit", params(Page), responses((status = OK, body = AuditPage)))]
pub async fn list_audit_entries(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Query(page): Query<Page>,
) -> Reply<AuditPage> {
    Ok(Json(app.engine.tenants.audit_log(&caller, page.paging()?).await?))
}
