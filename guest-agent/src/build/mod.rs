//! Handles the requests of a template's build. Each runs in a thread, with the agent's privileges.

mod covers;
mod tree;

use std::io::{self, BufReader, PipeReader, Write};
use std::path::Path;
use std::rc::Rc;
use std::sync::{LazyLock, Mutex, PoisonError};

use anyhow::{Error, Result};
use hotcell_copy::{Destination, Patterns, Source, extract, make_directories};
use hotcell_overlay::Baseline;
use hotcell_protocol::Reply;
use hotcell_protocol::build::{BuildRequest, VARIABLE};
use hotcell_protocol::guest::Responder;

use self::covers::Covers;
use crate::blocking::serve_in_thread;
use crate::clock::CLOCK_TICK;
use crate::control::Control;
use crate::user::User;
use crate::{Platform, flushes, layer};

/// What is in the root only because the guest runs.
const NOT_OF_THE_IMAGE: [&str; 5] = ["dev/*", "proc/*", "sys/*", "run/hotcell", "run/broker-*"];

pub static IS_BUILD: LazyLock<bool> = LazyLock::new(|| std::env::var_os(VARIABLE).is_some());

#[derive(Default)]
struct State {
    baseline: Baseline,
    covers: Covers,
}

/// Starts the request. The returned `Control` takes the archive of an `Extract`.
pub fn start(
    platform: Platform,
    request: BuildRequest,
    responder: &Responder,
) -> io::Result<Rc<Control>> {
    static STATE: LazyLock<Mutex<State>> = LazyLock::new(Mutex::default);
    serve_in_thread(responder, move |input, _, output| {
        let mut state = STATE.lock().unwrap_or_else(PoisonError::into_inner);
        let reply = state.perform(platform, request, input, output);
        reply.unwrap_or_else(|error| Reply::Refused(format!("{error:#}")))
    })
}

impl State {
    fn perform(
        &mut self,
        platform: Platform,
        request: BuildRequest,
        input: PipeReader,
        output: &mut impl Write,
    ) -> Result<Reply> {
        let ids_of = |name: &str| {
            User::find_on(platform, name).map(|user| (user.uid, user.gid)).map_err(Error::msg)
        };
        match request {
            BuildRequest::Extract { from, to, chown, chmod } => {
                // To `--chown`, a number alone is the group too, whatever /etc/passwd says.
                let owner = chown.map(|name| match name.parse::<u32>() {
                    Ok(id) => ids_of(&format!("{id}:{id}")),
                    Err(_) => ids_of(&name),
                });
                let chmod = chmod.map(|text| text.parse()).transpose().map_err(Error::msg)?;
                let destination = Destination { path: &to, owner: owner.transpose()?, chmod };
                extract(BufReader::with_capacity(64 << 10, input), from.as_ref(), &destination)?;
            }
            BuildRequest::Pack(selection) => {
                let ignored = Patterns::new(NOT_OF_THE_IMAGE);
                let source = Source { root: "/".into(), ignored, keeps_attributes: true };
                source.pack(&source.find(&selection.paths)?, &selection, output)?;
            }
            BuildRequest::MakeDirectory { path, .. } if Path::new(&path).is_dir() => {}
            BuildRequest::MakeDirectory { path, user } => {
                make_directories(path.as_ref(), Some(ids_of(&user)?))?;
            }
            BuildRequest::Cover { path, with } => self.covers.add(path.as_ref(), with)?,
            BuildRequest::EndStep => {
                self.covers.remove_all()?;
                if platform == Platform::Runsc {
                    flushes::sync_drives(platform)?;
                }
                // The next step's changes must get later times than this one's.
                std::thread::sleep(CLOCK_TICK);
            }
            BuildRequest::ExportChanges => layer::export(&mut self.baseline, output)?,
            BuildRequest::ExportTree { path } => tree::export(path.as_ref(), output)?,
            BuildRequest::FindUser(name) => {
                return ids_of(&name).map(|(uid, gid)| Reply::Ids { uid, gid });
            }
        }
        Ok(Reply::Done)
    }
}
