//! The pulling half of the distribution protocol, with basic and token authentication.
//!
//! The body of an error response is never shown, because a server can echo credentials in it.

use std::io::Read;

use base64::prelude::{BASE64_STANDARD, Engine};
use oci_spec::distribution::Reference;
use reqwest::blocking::Response;
use reqwest::header::{HeaderValue, WWW_AUTHENTICATE};
use reqwest::{StatusCode, Url};
use serde_json::Value;

use super::blobs::{self, BlobKind, Blobs};
use super::challenge::Challenge;
use super::credentials::{self, Credentials};
use super::download::Download;
use super::http::{Http, origin};
use super::retry::Backoff;
use super::scratch::Scratch;
use super::{FetchError, FetchOptions, Image, manifest};
use crate::{Digest, escaped};

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";

struct Registry<'a> {
    http: Http,
    base: Url,
    reference: &'a Reference,
    options: &'a FetchOptions,
    /// These are read only once the registry asks for authentication.
    credentials: Option<Credentials>,
    authorization: Option<HeaderValue>,
}

pub fn fetch(
    reference: &Reference,
    options: &FetchOptions,
    scratch: &mut Scratch<'_>,
) -> Result<Image, FetchError> {
    let pinned: Option<Digest> = reference.digest().map(str::parse).transpose()?;
    let mut registry = Registry::connect(reference, options)?;
    let name = reference.digest().or(reference.tag()).unwrap_or("latest");
    let bytes = registry.manifest(name)?;
    let digest = match pinned {
        Some(pinned) => {
            blobs::check_digest("the manifest", &pinned, &pinned.hasher().digest_of(&bytes))?;
            pinned
        }
        None => Digest::sha256(&bytes),
    };
    manifest::image(&mut registry, digest, bytes, scratch)
}

impl Blobs for Registry<'_> {
    fn open(&mut self, kind: BlobKind, digest: &Digest) -> Result<Box<dyn Read + '_>, FetchError> {
        Ok(Box::new(self.download(kind, digest.to_string())?))
    }
}

impl<'a> Registry<'a> {
    fn connect(reference: &'a Reference, options: &'a FetchOptions) -> Result<Self, FetchError> {
        let base = |scheme| {
            Url::parse(&format!("{scheme}://{}/v2/", reference.resolve_registry()))
                .map_err(|error| FetchError::BadSource(error.to_string()))
        };
        let secure = base("https")?;
        let http = Http::new(&secure, options)?;
        let base = if http.is_plain(&secure) { base("http")? } else { secure };
        let login = options.login.as_ref().map(|(user, password)| format!("{user}:{password}"));
        let credentials = login.map(|login| Credentials::Basic(BASE64_STANDARD.encode(login)));
        Ok(Self { http, base, reference, options, credentials, authorization: None })
    }

    /// A broken download starts again from its first byte, since a tag can move in between.
    fn manifest(&mut self, name: &str) -> Result<Vec<u8>, FetchError> {
        let mut backoff = Backoff::new(self.options.first_retry);
        loop {
            match blobs::document("the manifest", self.get(BlobKind::Manifest, name, 0)?) {
                Err(FetchError::Read { .. }) if backoff.wait(Default::default()) => {}
                read => return read,
            }
        }
    }

    fn download(&mut self, kind: BlobKind, name: String) -> Result<impl Read, FetchError> {
        let backoff = Backoff::new(self.options.first_retry);
        Download::start(move |offset| self.get(kind, &name, offset), backoff)
    }

    fn get(&mut self, kind: BlobKind, name: &str, offset: u64) -> Result<Response, FetchError> {
        let (route, accept) = match kind {
            BlobKind::Manifest => ("manifests", MANIFEST_TYPES),
            BlobKind::Other => ("blobs", "*/*"),
        };
        let mut url = self.base.clone();
        url.set_path(&format!("/v2/{}/{route}/{name}", self.reference.repository()));
        let mut response =
            self.http.get(url.clone(), accept, offset, self.authorization.as_ref())?;
        // A token can expire between two layers, so any request may be challenged. A host that we
        // were redirected to has no say in where credentials go.
        if response.status() == StatusCode::UNAUTHORIZED && response.url().origin() == url.origin()
        {
            self.authorization = Some(self.authenticate(&response)?);
            response = self.http.get(url, accept, offset, self.authorization.as_ref())?;
        }
        if response.status() == StatusCode::NOT_FOUND {
            let (registry, repository) = (self.reference.registry(), self.reference.repository());
            return Err(FetchError::NotFound(format!(
                "{registry} has no `{}` in {repository}; check the image's name and tag",
                escaped(name)
            )));
        }
        self.successful(response)
    }

    fn authenticate(&mut self, refusal: &Response) -> Result<HeaderValue, FetchError> {
        if self.credentials.is_none() {
            let (registry, repository) = (self.reference.registry(), self.reference.repository());
            let files = &self.options.credential_files;
            self.credentials = Some(credentials::find(files, registry, repository)?);
        }
        let basic = match &self.credentials {
            Some(Credentials::Basic(login)) => {
                Some(header("Basic", login).ok_or_else(|| self.denied())?)
            }
            _ => None,
        };
        let mut challenges = refusal.headers().get_all(WWW_AUTHENTICATE).iter();
        match challenges.find_map(|value| Challenge::parse(value.to_str().ok()?)) {
            Some(Challenge::Bearer { realm, service }) => self.token(&realm, service, basic),
            Some(Challenge::Basic) => basic.ok_or_else(|| self.denied()),
            None => Err(self.protocol_error("asks for neither basic nor token authentication")),
        }
    }

    fn token(
        &self,
        realm: &str,
        service: Option<String>,
        basic: Option<HeaderValue>,
    ) -> Result<HeaderValue, FetchError> {
        let mut url =
            Url::parse(realm).map_err(|_| self.protocol_error("names no token service"))?;
        let scope = format!("repository:{}:pull", self.reference.repository());
        let mut form = Vec::from_iter(service.as_deref().map(|service| ("service", service)));
        form.push(("scope", &scope));
        let response = if let Some(Credentials::IdentityToken(token)) = &self.credentials {
            form.extend([("grant_type", "refresh_token"), ("client_id", "hotcell")]);
            form.push(("refresh_token", token));
            let response = self.http.post_form(&url, &form)?;
            // OAuth 2 refuses an expired token with 400.
            if response.status() == StatusCode::BAD_REQUEST {
                return Err(self.denied());
            }
            response
        } else {
            url.query_pairs_mut().extend_pairs(form);
            self.http.get(url, "application/json", 0, basic.as_ref())?
        };
        let response = self.successful(response)?;
        let reply = blobs::document("the token", response)?;
        let reply: Value = serde_json::from_slice(&reply).unwrap_or_default();
        let field = |name| reply[name].as_str().filter(|token| !token.is_empty());
        let token = field("token").or_else(|| field("access_token"));
        token
            .and_then(|token| header("Bearer", token))
            .ok_or_else(|| self.protocol_error("gave no token"))
    }

    fn successful(&self, response: Response) -> Result<Response, FetchError> {
        let next_step = match response.status() {
            StatusCode::OK | StatusCode::PARTIAL_CONTENT => return Ok(response),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => return Err(self.denied()),
            StatusCode::TOO_MANY_REQUESTS => "use a mirror, log in, or try again later",
            _ => "check that it is a registry, or try again later",
        };
        let (server, status) = (origin(response.url()), response.status());
        Err(FetchError::Registry(format!("{server} answered {status}; {next_step}")))
    }

    fn denied(&self) -> FetchError {
        let (registry, repository) = (self.reference.registry(), self.reference.repository());
        let why = match &self.credentials {
            None => "without asking who you are; check the name".into(),
            Some(Credentials::Missing(advice)) => format!("without credentials; {advice}"),
            Some(_) => "with your credentials; check the name, or run `docker login` again".into(),
        };
        FetchError::Denied(format!("{registry} refuses access to {repository} {why}"))
    }

    fn protocol_error(&self, how: &str) -> FetchError {
        FetchError::Registry(format!("{} {how}", self.reference.registry()))
    }
}

fn header(scheme: &str, secret: &str) -> Option<HeaderValue> {
    let mut value = HeaderValue::from_str(&format!("{scheme} {secret}")).ok()?;
    value.set_sensitive(true);
    Some(value)
}
