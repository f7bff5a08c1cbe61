//! The template's service. It starts before the snapshot or the claim, when nobody reads its output,
//! so the agent keeps that output for whoever follows the service later.

mod log;
pub mod reseed;

use std::cell::Cell;
use std::rc::Rc;

use hotcell_protocol::guest::Responder;
use hotcell_protocol::{Channel, Reply};
use tokio::sync::watch;
use tokio::task::spawn_local;

use self::log::Log;
use crate::exec::{Output, Started};

/// One run of the service.
pub struct Run {
    pub started: Started,
    logs: [Log; 2],
    exit: watch::Receiver<Option<Reply>>,
    is_end_recorded: Rc<Cell<bool>>,
}

impl Run {
    /// `start` gets the place for the run's output, and what to call with its exit.
    pub fn start(
        start: impl FnOnce([Box<dyn Output>; 2], Box<dyn FnOnce(Reply)>) -> Started,
    ) -> Self {
        let (logs, (ended, exit)) = ([Log::default(), Log::default()], watch::channel(None));
        let output = logs.each_ref().map(|log| Box::new(log.writer()) as Box<dyn Output>);
        let started = start(output, Box::new(move |reply| _ = ended.send(Some(reply))));
        Self { started, logs, exit, is_end_recorded: Rc::default() }
    }

    pub fn is_news(&self) -> bool {
        !self.is_end_recorded.get()
    }

    /// Streams the output, and replies with the exit.
    pub fn follow(&self, responder: Responder, is_recorded: bool) {
        let ([stdout, stderr], mut exit) = (self.logs.clone(), self.exit.clone());
        let is_end_recorded = self.is_end_recorded.clone();
        spawn_local(async move {
            let followed = async {
                tokio::join!(
                    stdout.copy_to(responder.stream(Channel::Main)),
                    stderr.copy_to(responder.stream(Channel::Stderr)),
                );
                exit.wait_for(Option::is_some).await.ok()?.clone()
            };
            let exit = tokio::select! { biased; () = responder.released() => None, exit = followed => exit };
            if let Some(exit) = exit {
                is_end_recorded.set(is_end_recorded.get() || is_recorded);
                responder.reply(exit);
            }
        });
    }
}
