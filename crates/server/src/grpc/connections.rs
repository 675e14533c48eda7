//! Accepts connections, and closes those on which no call comes. tonic would wait for their first bytes for ever.

use futures::{FutureExt, Stream, future::BoxFuture, stream};
use std::{
    convert::Infallible,
    io,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll},
    time::Duration,
};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::{TcpListener, TcpStream},
    time::sleep,
};
use tokio_util::sync::CancellationToken;
use tonic::transport::server::{Connected, TlsConnectInfo};

/// The pause after a failed `accept`, which would otherwise fail again at once.
const BACK_OFF: Duration = Duration::from_millis(100);

pub fn incoming(
    listener: TcpListener,
    stopping: CancellationToken,
) -> impl Stream<Item = Result<Connection, Infallible>> {
    stream::unfold((listener, stopping), async |(listener, stopping)| {
        loop {
            match listener.accept().await {
                Ok((socket, _)) => return Some((Ok(Connection::new(socket, stopping.clone())), (listener, stopping))),
                Err(error) => {
                    crate::log_accept_error(&error);
                    sleep(BACK_OFF).await;
                }
            }
        }
    })
}

/// Whether a call has come on a connection.
#[derive(Clone, Default)]
pub struct Used(Arc<AtomicBool>);

pub fn mark_used(request: &axum::extract::Request) {
    let extensions = request.extensions();
    let used = extensions.get::<Used>().or(extensions.get().map(TlsConnectInfo::<Used>::get_ref));
    used.into_iter().for_each(|used| used.0.store(true, Relaxed));
}

pub struct Connection {
    socket: TcpStream,
    used: Used,
    /// Completes when an unused connection is due to be closed. `None` after that.
    patience: Option<BoxFuture<'static, Option<()>>>,
}

impl Connection {
    fn new(socket: TcpStream, stopping: CancellationToken) -> Self {
        socket.set_nodelay(true).ok();
        let patience = stopping.run_until_cancelled_owned(sleep(crate::FIRST_REQUEST));
        Self { socket, used: Used::default(), patience: Some(patience.boxed()) }
    }
}

impl Connected for Connection {
    type ConnectInfo = Used;

    fn connect_info(&self) -> Used {
        self.used.clone()
    }
}

impl AsyncRead for Connection {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        if !self.used.0.load(Relaxed) {
            self.patience.take_if(|patience| patience.poll_unpin(context).is_ready());
            if self.patience.is_none() {
                return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
            }
        }
        Pin::new(&mut self.socket).poll_read(context, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
