//! The ways to name an image.

use std::path::PathBuf;
use std::str::FromStr;

use oci_spec::distribution::Reference;

use super::FetchError;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Source {
    /// `[docker://][HOST/]NAME[:TAG][@DIGEST]`
    Registry(Reference),
    /// `oci:DIR[:TAG]`
    Layout { dir: PathBuf, tag: Option<String> },
    /// `docker-archive:FILE[:NAME:TAG]` or `oci-archive:FILE[:TAG]`
    Archive { file: PathBuf, tag: Option<String> },
}

impl FromStr for Source {
    type Err = FetchError;

    /// An error never quotes `text`, in which somebody may have put a password.
    fn from_str(text: &str) -> Result<Self, FetchError> {
        match text.split_once(':') {
            Some(("oci", rest)) => split(rest).map(|(dir, tag)| Self::Layout { dir, tag }),
            Some(("docker-archive" | "oci-archive", rest)) => {
                split(rest).map(|(file, tag)| Self::Archive { file, tag })
            }
            _ => Reference::from_str(text.strip_prefix("docker://").unwrap_or(text))
                .map(Self::Registry)
                .map_err(|error| FetchError::BadSource(error.to_string())),
        }
    }
}

fn split(text: &str) -> Result<(PathBuf, Option<String>), FetchError> {
    let (path, tag) = text.split_once(':').unwrap_or((text, ""));
    if path.is_empty() {
        return Err(FetchError::BadSource("the path is missing".into()));
    }
    Ok((path.into(), (!tag.is_empty()).then(|| tag.to_owned())))
}
