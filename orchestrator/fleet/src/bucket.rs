//! A prefix in an S3 bucket. The `AWS_*` variables give the endpoint and the credentials.

use std::io::Read;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, anyhow};
use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey, resolve_bucket_region};
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{
    ClientConfigKey, Error, ObjectStore, ObjectStoreExt, RetryConfig, WriteMultipart,
};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::{Result, Unavailable};

/// The timeout of requests that carry little or no content.
const QUESTION_TIMEOUT: Duration = Duration::from_secs(10);
const PART_TIMEOUT: Duration = Duration::from_mins(2);
const PART_BYTES: u64 = 8 << 20;
const MAX_PARTS: u64 = 9000;
const PARTS_AT_ONCE: usize = 3;

#[derive(Clone)]
pub struct Bucket(Arc<dyn ObjectStore>);

pub struct Listed {
    pub key: String,
    pub bytes: u64,
    pub written_at: SystemTime,
}

pub struct Download {
    pub bytes: u64,
    chunks: BoxStream<'static, object_store::Result<Bytes>>,
}

impl Bucket {
    /// Fails unless the bucket can be listed. `route` may change the endpoint's URL.
    pub async fn open(url: &str, route: impl Fn(&str) -> String) -> anyhow::Result<Self> {
        crate::choose_cryptography();
        let place =
            url.strip_prefix("s3://").map(|rest| rest.split_once('/').unwrap_or((rest, "")));
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-._".contains(&byte);
        let (name, prefix) = place
            .filter(|(name, _)| !name.is_empty() && name.bytes().all(is_allowed))
            .and_then(|(name, prefix)| Some((name, Path::parse(prefix).ok()?)))
            .context("--s3 or fleet.s3 must be like s3://BUCKET or s3://BUCKET/PREFIX")?;
        // The library counts this time from a request's start, so it must outlast any download.
        let retry = RetryConfig {
            max_retries: 3,
            retry_timeout: Duration::from_hours(24),
            ..Default::default()
        };
        let mut builder = AmazonS3Builder::from_env()
            .with_bucket_name(name)
            .with_retry(retry)
            // Signing payloads is needless, since readers check every byte against our digests.
            .with_unsigned_payload(true)
            .with_config(AmazonS3ConfigKey::Client(ClientConfigKey::Timeout), "24h");
        for key in [AmazonS3ConfigKey::Endpoint, AmazonS3ConfigKey::S3Endpoint] {
            if let Some(endpoint) = builder.get_config_value(&key) {
                let url = reqwest::Url::parse(&endpoint)
                    .ok()
                    .filter(|it| it.scheme().starts_with("http"));
                let url = url.context("AWS_ENDPOINT_URL must be like https://HOST:PORT")?;
                // Google Cloud Storage deletes only one object at a time.
                if url.host_str().is_some_and(|host| host.ends_with(".googleapis.com")) {
                    builder = builder.with_disable_bulk_delete(true);
                }
                builder = builder
                    .with_allow_http(url.scheme() == "http")
                    .with_config(key, route(url.as_str()));
            }
        }
        let credentials =
            [AmazonS3ConfigKey::AccessKeyId, AmazonS3ConfigKey::Token, AmazonS3ConfigKey::Region];
        let values = credentials.iter().filter_map(|key| builder.get_config_value(key));
        anyhow::ensure!(
            values.collect::<String>().bytes().all(|byte| byte.is_ascii_graphic()),
            "AWS_ACCESS_KEY_ID, AWS_SESSION_TOKEN or AWS_REGION holds a space or a control character; remove it"
        );
        let is_set = |key| builder.get_config_value(&key).is_some();
        anyhow::ensure!(
            is_set(AmazonS3ConfigKey::AccessKeyId) || std::env::var_os("AWS_PROFILE").is_none(),
            "Hotcell reads no AWS_PROFILE; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or unset it to use the machine's role"
        );
        let places =
            [AmazonS3ConfigKey::Endpoint, AmazonS3ConfigKey::S3Endpoint, AmazonS3ConfigKey::Region];
        if !places.into_iter().any(is_set) {
            let region =
                timeout(QUESTION_TIMEOUT, resolve_bucket_region(name, &Default::default())).await;
            let region = region.ok().and_then(|it| it.ok());
            builder = builder
                .with_region(region.context("cannot find the bucket's region; set AWS_REGION")?);
        }
        let bucket = Self(Arc::new(PrefixStore::new(builder.build()?, prefix)));
        bucket.has_any("fleets").await.map_err(|Unavailable { cause, .. }| {
            // The library keeps the status of a failed listing to itself, so all advice is given.
            anyhow!(
                "cannot use {url}: {cause}; check that the bucket of --s3 exists, AWS_ENDPOINT_URL and AWS_REGION, and the rights of AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            )
        })?;
        Ok(bucket)
    }

    pub async fn has(&self, key: &str) -> Result<bool> {
        let path = Path::from(key);
        Ok(within(QUESTION_TIMEOUT, unless_absent(self.0.head(&path))).await?.is_some())
    }

    pub async fn has_any(&self, prefix: &str) -> Result<bool> {
        Ok(within(QUESTION_TIMEOUT, self.0.list(Some(&prefix.into())).try_next()).await?.is_some())
    }

    pub async fn get(&self, key: &str) -> Result<Option<Download>> {
        let path = Path::from(key);
        let found = within(QUESTION_TIMEOUT, unless_absent(self.0.get(&path))).await?;
        Ok(found.map(|found| Download { bytes: found.meta.size, chunks: found.into_stream() }))
    }

    pub async fn put(&self, key: &str, content: Bytes) -> Result<()> {
        let limit = if content.len() < 1 << 20 { QUESTION_TIMEOUT } else { PART_TIMEOUT };
        within(limit, self.0.put(&key.into(), content.into())).await.map(drop)
    }

    /// Uploads a stream in bounded memory. `source` may block.
    pub async fn put_from(
        &self,
        key: &str,
        source: Box<dyn Read + Send>,
        bytes: u64,
    ) -> Result<()> {
        let part_bytes = PART_BYTES.max(bytes / MAX_PARTS);
        let read = |mut source: Box<dyn Read + Send>| async move {
            let read = spawn_blocking(move || {
                let mut part = Vec::new();
                source.by_ref().take(part_bytes).read_to_end(&mut part).map(|_| (part, source))
            });
            read.await.map_err(unavailable)?.map_err(unavailable)
        };
        let (mut part, mut source) = read(source).await?;
        if bytes <= part_bytes {
            return self.put(key, part.into()).await;
        }
        let upload = within(QUESTION_TIMEOUT, self.0.put_multipart(&key.into())).await?;
        let mut upload = WriteMultipart::new_with_chunk_size(upload, part_bytes as usize);
        while !part.is_empty() {
            upload.put(part.into());
            let next = async {
                within(PART_TIMEOUT, upload.wait_for_capacity(PARTS_AT_ONCE)).await?;
                read(source).await
            };
            match next.await {
                Ok(next) => (part, source) = next,
                Err(error) => {
                    return within(QUESTION_TIMEOUT, upload.abort()).await.and(Err(error));
                }
            }
        }
        within(PART_TIMEOUT, upload.finish()).await.map(drop)
    }

    pub async fn list(&self, prefix: &str) -> Result<Vec<Listed>> {
        let (mut all, mut listing) = (Vec::new(), self.0.list(Some(&prefix.into())));
        while let Some(found) = within(PART_TIMEOUT, listing.try_next()).await? {
            let (key, written_at) = (found.location.into(), found.last_modified.into());
            all.push(Listed { key, bytes: found.size, written_at });
        }
        Ok(all)
    }

    pub async fn delete(&self, keys: Vec<String>) -> Result<()> {
        let paths = stream::iter(keys).map(|key| Ok(Path::from(key))).boxed();
        let mut deleted = self.0.delete_stream(paths);
        loop {
            if let Some(None) = within(PART_TIMEOUT, unless_absent(deleted.try_next())).await? {
                return Ok(());
            }
        }
    }
}

impl Download {
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        within(QUESTION_TIMEOUT * 3, self.chunks.try_next()).await
    }

    /// Reads the whole download into memory. The caller must check its size first.
    pub async fn whole(mut self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        while let Some(chunk) = self.next().await? {
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes)
    }

    /// Returns a reader for use on a blocking thread. Its errors wrap a [`hotcell_api::Error`].
    pub fn reader(self) -> impl Read + Send + 'static {
        Reader { download: self, rest: Bytes::new(), runtime: tokio::runtime::Handle::current() }
    }
}

struct Reader {
    download: Download,
    rest: Bytes,
    runtime: tokio::runtime::Handle,
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        while self.rest.is_empty() {
            let next =
                self.runtime.block_on(self.download.next()).map_err(hotcell_api::Error::from);
            match next.map_err(std::io::Error::other)? {
                Some(chunk) => self.rest = chunk,
                None => return Ok(0),
            }
        }
        self.rest.split_to(self.rest.len().min(buffer.len())).as_ref().read(buffer)
    }
}

async fn unless_absent<T>(
    work: impl Future<Output = object_store::Result<T>>,
) -> object_store::Result<Option<T>> {
    match work.await {
        Err(Error::NotFound { .. }) => Ok(None),
        done => done.map(Some),
    }
}

async fn within<T>(
    limit: Duration,
    work: impl Future<Output = object_store::Result<T>>,
) -> Result<T> {
    let done = timeout(limit, work).await.map_err(|_| unavailable("timed out"))?;
    // The outer errors repeat the inner ones, and name the endpoint, which is no tenant's business.
    done.map_err(|error| unavailable(anyhow::Error::from(error).root_cause()))
}

fn unavailable(cause: impl std::fmt::Display) -> Unavailable {
    let cause = cause.to_string().replace(char::is_control, " ").chars().take(300).collect();
    Unavailable { service: "S3", cause }
}
