//! The dashboard's files. They are all that is served without a key, and hold nothing about the
//! host: the page asks for a key, and calls `/v1` with it like any other client.

pub mod report;

use axum::extract::Request;
use axum::http::Method;
use axum::http::header::CONTENT_SECURITY_POLICY;
use axum::middleware::Next;
use axum::response::{IntoResponse, Redirect, Response};

use crate::body::typed;

const HTML: &str = "text/html; charset=utf-8";
const SCRIPT: &str = "text/javascript; charset=utf-8";

/// Each file's path below `/dashboard/`, its content type and its content.
const FILES: &[(&str, &str, &str)] = &[
    ("", HTML, include_str!("page/index.html")),
    ("icon.svg", "image/svg+xml", include_str!("page/icon.svg")),
    ("style.css", "text/css; charset=utf-8", include_str!("page/style.css")),
    ("actions.js", SCRIPT, include_str!("page/actions.js")),
    ("address.js", SCRIPT, include_str!("page/address.js")),
    ("api.js", SCRIPT, include_str!("page/api.js")),
    ("dom.js", SCRIPT, include_str!("page/dom.js")),
    ("format.js", SCRIPT, include_str!("page/format.js")),
    ("host.js", SCRIPT, include_str!("page/host.js")),
    ("latency.js", SCRIPT, include_str!("page/latency.js")),
    ("main.js", SCRIPT, include_str!("page/main.js")),
    ("output.js", SCRIPT, include_str!("page/output.js")),
    ("pager.js", SCRIPT, include_str!("page/pager.js")),
    ("poll.js", SCRIPT, include_str!("page/poll.js")),
    ("report.js", SCRIPT, include_str!("page/report.js")),
    ("sandbox.js", SCRIPT, include_str!("page/sandbox.js")),
    ("sandboxes.js", SCRIPT, include_str!("page/sandboxes.js")),
    ("service.js", SCRIPT, include_str!("page/service.js")),
    ("task.js", SCRIPT, include_str!("page/task.js")),
    ("tasks.js", SCRIPT, include_str!("page/tasks.js")),
    ("templates.js", SCRIPT, include_str!("page/templates.js")),
    ("usage.js", SCRIPT, include_str!("page/usage.js")),
];

/// These isolate the dashboard from guests' pages on exposed ports, which may be same-site.
const HEADERS: [(&str, &str); 6] = [
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("origin-agent-cluster", "?1"),
    ("referrer-policy", "no-referrer"),
    ("cache-control", "no-cache"),
    // An unauthenticated client may not keep a connection open.
    ("connection", "close"),
];

/// Serves the dashboard's files, and passes any other request on to authentication.
pub async fn serve(request: Request, next: Next) -> Response {
    match file(request.uri().path()) {
        Some(file) if [Method::GET, Method::HEAD].contains(request.method()) => {
            (HEADERS, file).into_response()
        }
        _ => next.run(request).await,
    }
}

fn file(path: &str) -> Option<Response> {
    if ["/", "/dashboard"].contains(&path) {
        // The URL is relative, like all URLs in the page, so a proxy may add a path prefix.
        return Some(Redirect::temporary("dashboard/").into_response());
    }
    let wanted = path.strip_prefix("/dashboard/")?;
    let &(_, content_type, content) = FILES.iter().find(|(name, ..)| *name == wanted)?;
    Some((typed(content_type), [(CONTENT_SECURITY_POLICY, policy())], content).into_response())
}

/// The page's Content Security Policy. A framed report inherits it, so it must allow the report's
/// style sheet.
fn policy() -> String {
    format!(
        "default-src 'none'; script-src 'self'; style-src 'self' {}; img-src 'self'; \
         connect-src 'self'; frame-src blob:; base-uri 'none'; form-action 'none'; \
         frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'",
        hotcell_report::style_source()
    )
}
