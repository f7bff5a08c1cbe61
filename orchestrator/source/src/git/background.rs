//! Work on a repository that runs on a thread of its own, while the files are being read.

use std::thread::{self, JoinHandle};

use crate::error::{Error, Result};

pub(super) struct Background<T>(JoinHandle<Result<T>>);

impl<T: Send + 'static> Background<T> {
    pub fn start(
        repository: &gix::Repository,
        work: impl FnOnce(gix::Repository) -> Result<T> + Send + 'static,
    ) -> Result<Self> {
        let repository = repository.clone();
        thread::Builder::new().spawn(move || work(repository)).map(Self).map_err(Error::Temporary)
    }

    pub fn finish(self) -> Result<T> {
        self.0.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}
