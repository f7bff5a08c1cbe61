//! Paths as E2B's clients mean them.

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{HeaderMap, header};
use hotcell_api::{Code, Error, from_base64};
use hotcell_engine::Files;
use hotcell_protocol::escape_start;
use hotcell_store::Node;

use crate::e2b::gate::Target;
use crate::{ApiError, App};

/// A sandbox's files as one of its users sees them. As at E2B, the user owns new files, and file
/// permissions are not enforced.
#[derive(Clone)]
pub struct View {
    files: Files,
    home: String,
    /// Where a relative path starts: in the repository if there is one, or else at home.
    pub start: String,
}

pub struct Place {
    pub files: Files,
    /// The absolute path.
    pub path: String,
}

impl FromRequestParts<App> for View {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self, ApiError> {
        let target = Target::from_request_parts(parts, app).await?;
        Ok(Self::of(app, &target, user_in(&parts.headers)?).await?)
    }
}

/// Reads the user's name, which comes as basic authentication without a password.
pub fn user_in(headers: &HeaderMap) -> Result<Option<String>, Error> {
    let login =
        headers.get(header::AUTHORIZATION).and_then(|it| it.to_str().ok()?.strip_prefix("Basic "));
    let login = login.map(|login| from_base64("the user", login)).transpose()?;
    Ok(login.and_then(|login| String::from_utf8_lossy(&login).split(':').next().map(Into::into)))
}

impl View {
    pub async fn of(app: &App, target: &Target, user: Option<String>) -> Result<Self, Error> {
        let user = user.filter(|user| !user.is_empty());
        let name = escape_start(user.as_deref().unwrap_or("of the template").as_bytes(), 100);
        let files =
            app.engine.sandboxes.files(&target.caller, &target.id, user, "/".into()).await?;
        let unknown = || {
            Code::Unauthenticated
                .because(format!("invalid username: '{name}'; the sandbox has no user {name}"))
        };
        let home = files.home().await?.ok_or_else(unknown)?;
        let has_repository = target.active.sandbox.base != Node::empty_digest();
        let start = if has_repository { target.active.workspace.clone() } else { home.clone() };
        Ok(Self { files: files.privileged(), home, start })
    }

    pub fn place(&self, path: &str) -> Result<Place, Error> {
        let path = resolve(path, &self.home, &self.start);
        Ok(Place { files: self.files.at(path.clone().into())?, path })
    }
}

impl Place {
    pub fn child(&self, name: &str) -> Result<Self, Error> {
        self.at(format!("{}/{name}", self.path.trim_end_matches('/')))
    }

    pub fn at(&self, path: String) -> Result<Self, Error> {
        Ok(Self { files: self.files.at(path.clone().into())?, path })
    }
}

fn resolve(path: &str, home: &str, start: &str) -> String {
    let (top, rest) = match path.strip_prefix('~') {
        Some(rest) if rest.is_empty() || rest.starts_with('/') => (home, rest),
        _ if path.starts_with('/') => ("", path),
        _ => (start, path),
    };
    let mut names = Vec::new();
    for name in top.split('/').chain(rest.split('/')) {
        match name {
            "" | "." => {}
            ".." => drop(names.pop()),
            name => names.push(name),
        }
    }
    format!("/{}", names.join("/"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_path_is_made_absolute_and_plain() {
        assert_eq!(
            ["", "a/./b/", "~", "~/a", "~a", "/x//../y", "../../.."]
                .map(|path| super::resolve(path, "/h", "/w")),
            ["/w", "/w/a/b", "/h", "/h/a", "/w/~a", "/y", "/"]
        );
    }
}
