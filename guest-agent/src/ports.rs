//! Forwards connections from the host to TCP ports on the guest's loopback.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::Duration;

use hotcell_protocol::guest::Responder;
use hotcell_protocol::{Channel, Reply};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::control::{Control, Controls};

/// A loopback connection waits only while the listener's backlog is full.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);

/// Serves one connection until the host releases it.
pub async fn connect(port: u16, responder: Responder, controls: Controls) {
    let (mut socket, control) = match open(port).await {
        Ok(opened) => opened,
        Err(error) => return responder.reply(Reply::Refused(error.to_string())),
    };
    controls.insert(responder.id(), &control);
    // Ending this stream tells the host that the connection is open.
    drop(responder.stream(Channel::Stderr));
    let pump = async {
        let (stream, mut buffer) = (responder.stream(Channel::Main), Vec::with_capacity(32 << 10));
        while matches!(socket.read_buf(&mut buffer).await, Ok(1..))
            && stream.write(&buffer).await.is_ok()
        {
            buffer.clear();
        }
        drop(stream);
        // The socket stays open, because the host may still have data to send.
        std::future::pending::<()>().await;
    };
    tokio::select! { () = pump => {} () = responder.released() => {} }
}

async fn open(port: u16) -> io::Result<(TcpStream, Rc<Control>)> {
    let dial = async |address: IpAddr| {
        timeout(CONNECT_TIMEOUT, TcpStream::connect((address, port))).await?
    };
    let socket = match dial(Ipv4Addr::LOCALHOST.into()).await {
        Ok(socket) => socket,
        Err(error) => dial(Ipv6Addr::LOCALHOST.into()).await.map_err(|_| error)?,
    };
    socket.set_nodelay(true)?;
    let control = Control::for_socket(socket.as_fd().try_clone_to_owned()?)?;
    Ok((socket, Rc::new(control)))
}
