//! A checkpoint saves a running VM in a directory. It holds a hard link to every file that the VM
//! depends on, from the template's memory to the Firecracker binary, so no rebuild, upgrade or
//! garbage collection can break it.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, ensure};
use hotcell_protocol::Slot;
use hotcell_protocol::host::Link;
use serde::{Deserialize, Serialize};

use crate::drive::copy_sparse;
use crate::firecracker::types::{MemoryBackend, SnapshotType};
use crate::jail::{Binaries, FIXED_MAC_FILE, Jail};
use crate::memory::{CHAIN_FILE, MemoryChain, keeps_exact_holes, new_layer_name};
use crate::pager::{self, WORKING_SET_FILE};
use crate::seal::make_immutable;
use crate::shared_memory::{Reservation, SharedMemory};
use crate::snapshot::{MEMORY_FILE, STATE_FILE};
use crate::vm::drive_file;
use crate::warden::hard_link;
use crate::{Priority, Runtime, Tracking, Vm, blocking, remove_path};

const FORMAT: u32 = 1;
/// How long a restored VM runs before its working set is saved a second time.
const WORKING_SET_DELAY: std::time::Duration = std::time::Duration::from_secs(3);
const METADATA_FILE: &str = "checkpoint.json";
const BINARIES: [&str; 2] = ["firecracker", "jailer"];
/// Before Firecracker 1.14.2, a diff snapshot of more memory is corrupt.
const MAX_EARLY_DIFF_MIB: u32 = 3 << 10;

#[derive(Debug, Clone)]
pub struct Checkpoint {
    pub dir: PathBuf,
}

#[derive(Serialize, Deserialize)]
struct Metadata {
    format: u32,
    host: String,
    vcpus: u8,
    memory_mib: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Memory {
    /// Only the dirty pages, where that is possible.
    Diff,
    Full,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Drives {
    /// Copy the writable drives, so that the VM can keep running.
    Copy,
    /// Hard-link the writable drives. The VM may run again only if the checkpoint is discarded.
    Take,
}

/// How many VMs are about to start from a checkpoint.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Clones {
    #[default]
    One,
    Many,
}

impl Vm {
    /// Saves the VM in `target`, and returns the bytes that this takes beyond the template's files.
    /// The VM stays paused until [`Vm::resume`], even after a failure. The checkpoint is durable
    /// only after [`Checkpoint::sync`].
    pub async fn checkpoint(
        &self,
        target: &Checkpoint,
        (vcpus, memory_mib): (u8, u32),
        memory: Memory,
        drives: Drives,
    ) -> Result<u64> {
        static EXACT_HOLES: OnceLock<bool> = OnceLock::new();
        let (jail, runtime) = (self.jail.clone(), self.runtime().clone());
        let diff_is_reliable =
            memory_mib <= MAX_EARLY_DIFF_MIB || self.is_at_least([1, 14, 2]).await?;
        let dir = jail.dir();
        let chain = blocking(move || {
            let may_diff = memory == Memory::Diff
                && diff_is_reliable
                && pager::is_available()
                && *EXACT_HOLES.get_or_init(|| keeps_exact_holes(&dir));
            let chain = MemoryChain::load(&dir).ok().filter(|_| may_diff);
            // Taking a snapshot clears the record of dirty pages. Remove the list of layers first,
            // so that the next snapshot is a full one if this one fails.
            remove_path(&dir.join(CHAIN_FILE)).map(|()| chain)
        });
        let (chain, file) = (chain.await?, new_layer_name()?);
        self.pause().await?;
        let kind = if chain.is_some() { SnapshotType::Diff } else { SnapshotType::Full };
        let written = self.write_snapshot(&file, kind).await;

        let (target, metadata) = (
            target.clone(),
            Metadata { format: FORMAT, host: runtime.host_fingerprint.clone(), vcpus, memory_mib },
        );
        blocking(move || {
            remove_path(&jail.root().join(&file))?;
            written.or_else(|error| remove_path(&jail.dir().join(&file)).and(Err(error)))?;
            let chain = record_memory(&jail.dir(), chain, file)?;
            target
                .fill(&jail, &chain, drives, &metadata)
                .inspect_err(|_| _ = remove_path(&target.dir))
        })
        .await
        .context("cannot store the VM")
    }

    /// Starts a new VM from a checkpoint, and connects its agent to `link`. The checkpoint is not
    /// changed. If the snapshot cannot be loaded, `link` stays open for another attempt.
    pub async fn restore_checkpoint(
        runtime: &Arc<Runtime>,
        checkpoint: &Checkpoint,
        link: Link,
        clones: Clones,
        reserve: impl FnOnce(u64) -> Reservation + Send + 'static,
    ) -> Result<Self> {
        let (shared, source) = (runtime.clone(), checkpoint.clone());
        let (jail, process, shared_memory) = blocking(move || {
            let metadata = source.metadata(&shared)?;
            let [firecracker, jailer] = BINARIES.map(|name| source.dir.join(name));
            let chain = MemoryChain::load(&source.dir)?;
            let top_layer = source.dir.join(chain.files().last().unwrap_or(MEMORY_FILE));
            let memory = shared.shared_memories.of(&top_layer)?;
            let whole = source.whole_memory(&shared, &chain, &memory, clones, reserve)?;
            let (jail, process) = shared.jails.launch(
                &Binaries { firecracker, jailer },
                (metadata.vcpus, metadata.memory_mib),
                Priority::Serving,
                |jail| source.populate(jail, &chain, whole.as_deref()),
            )?;
            Ok((jail, process, memory))
        })
        .await?;
        let has_pager = jail.dir().join(WORKING_SET_FILE).exists();
        let mut vm = Self::of(runtime, jail, process);
        vm.shared_memory = Some(shared_memory);
        let memory = match has_pager {
            true => MemoryBackend::Uffd(pager::SOCKET),
            false => MemoryBackend::File(MEMORY_FILE),
        };
        let loaded = vm.load(memory, Tracking::DirtyPages).await;
        if loaded.is_ok() {
            vm.link = link;
        }
        vm.await_agent(loaded).await
    }

    /// Keeps [`Vm::destroy`] from closing the link, so that [`Vm::restore_checkpoint`] can reuse it for a new VM.
    pub fn keep_link_open(&self) {
        self.keeps_link_open.store(true, std::sync::atomic::Ordering::SeqCst);
    }

    /// Copies this VM's working set into the checkpoint that it came from, so that later VMs can
    /// prefetch those pages. It copies once now, and the returned future copies again after the VM
    /// has done its first work.
    pub fn share_working_set(&self, checkpoint: &Checkpoint) -> impl Future<Output = ()> + use<> {
        let [target, partial] = [WORKING_SET_FILE, self.id()].map(|name| checkpoint.dir.join(name));
        let source = self.jail.dir().join(WORKING_SET_FILE);
        let share =
            move || _ = fs::copy(&source, &partial).and_then(|_| fs::rename(&partial, &target));
        share();
        async move {
            tokio::time::sleep(WORKING_SET_DELAY).await;
            share();
        }
    }
}

/// Records a new memory snapshot in a jail's directory: as a layer on `chain`, or without one as
/// the full image.
fn record_memory(dir: &Path, chain: Option<MemoryChain>, file: String) -> Result<MemoryChain> {
    let chain = match chain {
        Some(mut chain) => chain.add(dir, file).map(|()| chain)?,
        None => {
            make_immutable(&dir.join(&file))?;
            fs::rename(dir.join(file), dir.join(MEMORY_FILE))?;
            MemoryChain { has_own_image: true, ..MemoryChain::default() }
        }
    };
    make_immutable(&dir.join(STATE_FILE))?;
    chain.save(dir).map(|()| chain)
}

impl Checkpoint {
    pub fn sync(&self) -> Result<()> {
        for entry in fs::read_dir(&self.dir)? {
            File::open(entry?.path())?.sync_all()?;
        }
        Ok(self
            .dir
            .ancestors()
            .take(3)
            .try_for_each(|directory| File::open(directory)?.sync_all())?)
    }

    /// Makes a durable copy out of hard links, which is safe because nothing writes to these files.
    pub fn link_as(&self, target: &Self) -> Result<()> {
        fs::create_dir_all(&target.dir)?;
        for entry in fs::read_dir(&self.dir)? {
            let entry = entry?;
            hard_link(entry.path(), target.dir.join(entry.file_name()))?;
        }
        target.sync()
    }

    pub fn has_memory(&self) -> bool {
        self.dir.join(METADATA_FILE).exists()
    }

    /// Explains why the saved memory cannot be resumed on this host, or returns `None` if it can. A
    /// cold start from the drives works either way.
    pub fn resume_obstacle(&self, runtime: &Runtime) -> Option<String> {
        match self.has_memory() {
            true => self.metadata(runtime).err().map(|error| error.to_string()),
            false => Some("only its files were kept".into()),
        }
    }

    fn metadata(&self, runtime: &Runtime) -> Result<Metadata> {
        let metadata: Metadata = serde_json::from_slice(&fs::read(self.dir.join(METADATA_FILE))?)?;
        ensure!(metadata.format == FORMAT, "a newer Hotcell wrote it");
        ensure!(metadata.host == runtime.host_fingerprint, "the host's CPU or kernel has changed");
        Ok(metadata)
    }

    /// Links or copies a paused VM's files into the checkpoint. Returns its size beyond the
    /// template's.
    fn fill(
        &self,
        jail: &Jail,
        chain: &MemoryChain,
        drives: Drives,
        metadata: &Metadata,
    ) -> Result<u64> {
        fs::create_dir_all(&self.dir)?;
        let link = |name: &str| hard_link(jail.dir().join(name), self.dir.join(name));
        chain.files().chain(BINARIES).chain([STATE_FILE, CHAIN_FILE]).try_for_each(link)?;
        for (slot, name) in Slot::ALL.map(|slot| (slot, drive_file(slot))) {
            match File::open(jail.dir().join(&name)) {
                Ok(drive) if slot.is_writable() && drives == Drives::Copy => {
                    copy_sparse(&drive, &File::create_new(self.dir.join(name))?)?
                }
                Ok(_) => link(&name)?,
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
                Err(error) => return Err(error.into()),
            }
        }
        for name in [WORKING_SET_FILE, FIXED_MAC_FILE] {
            if jail.dir().join(name).exists() {
                fs::copy(jail.dir().join(name), self.dir.join(name))?;
            }
        }
        fs::write(self.dir.join(METADATA_FILE), serde_json::to_vec(metadata)?)?;
        let own = chain.files().skip(usize::from(!chain.has_own_image));
        let memory = own.map(|name| Ok(fs::metadata(self.dir.join(name))?.blocks() * 512));
        Ok(memory.sum::<Result<u64>>()? + self.drive_bytes())
    }

    /// Returns one file with all of the memory, or `None` if a page server should serve the layers.
    /// That starts a lone VM sooner, since nothing is copied.
    fn whole_memory(
        &self,
        runtime: &Runtime,
        chain: &MemoryChain,
        memory: &Arc<SharedMemory>,
        clones: Clones,
        reserve: impl FnOnce(u64) -> Reservation,
    ) -> Result<Option<PathBuf>> {
        let merge = || {
            memory.merged((chain, &self.dir), &runtime.scratch(), reserve, pager::is_available())
        };
        if chain.layers.is_empty() {
            Ok(Some(self.dir.join(MEMORY_FILE)))
        } else if !pager::is_available() {
            merge().map(Some).context("cannot put the memory in one file")
        } else if clones == Clones::Many || Arc::strong_count(memory) > 1 {
            let failed =
                |error: &anyhow::Error| tracing::warn!("clones share no memory: {error:#}");
            Ok(merge().inspect_err(failed).ok())
        } else {
            Ok(None)
        }
    }

    /// Puts the checkpoint's files into a new jail. The jail keeps the layers even if its VM maps
    /// the `whole` memory, so that its own checkpoints add only what it has changed.
    fn populate(&self, jail: &Jail, chain: &MemoryChain, whole: Option<&Path>) -> Result<()> {
        chain
            .files()
            .chain([CHAIN_FILE])
            .try_for_each(|name| jail.link_into_dir(&self.dir.join(name), name))?;
        jail.link_into_chroot(&self.dir.join(STATE_FILE), STATE_FILE)?;
        if self.dir.join(FIXED_MAC_FILE).exists() {
            jail.create_file(FIXED_MAC_FILE)?;
        }
        if let Some(whole) = whole {
            jail.link_into_chroot(whole, MEMORY_FILE)?;
        } else {
            fs::write(
                jail.dir().join(WORKING_SET_FILE),
                fs::read(self.dir.join(WORKING_SET_FILE)).unwrap_or_default(),
            )?;
        }
        jail.create_file("empty")?;
        Slot::ALL.into_iter().try_for_each(|slot| {
            let name = drive_file(slot);
            let source = self.dir.join(&name);
            if slot.is_writable() {
                copy_sparse(&File::open(source)?, &jail.create_file(&name)?)?;
                jail.link_into_chroot(&jail.dir().join(&name), &name)
            } else if source.exists() {
                jail.link_into_both(&source, &name)
            } else {
                jail.link_into_chroot(&jail.dir().join("empty"), &name)
            }
        })
    }
}
