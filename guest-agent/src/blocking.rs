//! Serves a request with blocking calls.

use std::io::{self, BufWriter, PipeReader, Write};
use std::rc::Rc;
use std::sync::atomic::AtomicBool;

use hotcell_protocol::guest::{Responder, Stream};
use hotcell_protocol::{Channel, Reply};
use tokio::net::unix::pipe;
use tokio::runtime::Handle;
use tokio::task::spawn_local;

use crate::control::Control;

/// Runs `serve` in a new thread, with the request's input, whether that has ended properly, and its
/// output. The returned `Control` takes the input.
pub fn serve_in_thread(
    responder: &Responder,
    serve: impl FnOnce(PipeReader, &AtomicBool, &mut BufWriter<BlockingStream>) -> Reply
    + Send
    + 'static,
) -> io::Result<Rc<Control>> {
    // Closing the pipe also tells the thread that the host has released the request.
    let (input, feeder) = io::pipe()?;
    let feeder = pipe::Sender::from_owned_fd(feeder.into())?;
    let control = Rc::new(Control::new(Some(feeder), None, None));
    let mut output = BlockingStream::buffered(responder.stream(Channel::Main));
    let (answer, input_ended) = (responder.clone(), control.input_ended.clone());
    std::thread::Builder::new().spawn(move || {
        let reply = serve(input, &input_ended, &mut output);
        drop(output);
        answer.reply(reply);
    })?;
    let (responder, held) = (responder.clone(), control.clone());
    spawn_local(async move {
        responder.released().await;
        drop(held);
    });
    Ok(control)
}

/// Adapts a stream to the host to `std::io::Write`, for use on blocking threads.
pub struct BlockingStream {
    stream: Stream,
    runtime: Handle,
}

impl BlockingStream {
    pub fn buffered(stream: Stream) -> BufWriter<Self> {
        BufWriter::with_capacity(64 << 10, Self { stream, runtime: Handle::current() })
    }
}

impl Write for BlockingStream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.runtime.block_on(self.stream.write(bytes)).map_err(io::Error::other)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
