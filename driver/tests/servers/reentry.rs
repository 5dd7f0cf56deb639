//! The program's own code, wherever an async connection runs it, may use that connection.

use std::fmt::Write;
use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Wake, Waker};
use std::thread;

use bareverbs::tokio::Connection;
use bareverbs::{Departure, Request};
use tokio::io::AsyncWriteExt;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

use crate::support::*;

/// Runs a test on a runtime of its own, so that a deadlock fails it.
fn unless_stuck(test: impl AsyncFnOnce() + Send + 'static) {
    let (finished, finish) = mpsc::channel();
    thread::spawn(move || {
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(test());
        finished.send(()).unwrap();
    });
    finish.recv_timeout(PATIENCE).unwrap();
}

/// Bytes that keep something alive.
struct Holding<T>([u8; 8], T);

impl<T> AsMut<[u8]> for Holding<T> {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

/// Posts a send of a buffer whose owner holds `held`, and cancels it.
fn cancel_send(sides: &Sides, connection: &Connection, held: impl Send + 'static) {
    let buffer = sides.domains[0].adopt(Holding(*b"farewell", held)).unwrap();
    let sending = pin!(connection.send(buffer));
    assert!(sending.poll(&mut Context::from_waker(Waker::noop())).is_pending());
}

/// The client's end, which has room to send, and then the server's.
async fn ready(sides: &mut Sides) -> (Arc<Connection>, Connection) {
    let (client, server) = sides.connect().await;
    client.send(b"ready").await.unwrap();
    server.receive().await.unwrap();
    (Arc::new(client), server)
}

#[test]
fn a_cancelled_send_may_own_its_connection() {
    unless_stuck(async || {
        let mut sides = Sides::new(&small());
        let (client, server) = ready(&mut sides).await;
        cancel_send(&sides, &client, client.clone());
        drop(client);
        assert_eq!(server.receive().await.unwrap().unwrap().data(), b"farewell");
        assert_eq!(server.ended().await, Departure::Goodbye);
    });
}

#[test]
fn so_it_may_when_the_runtime_shuts_down() {
    let (held, gone) = mpsc::channel::<()>();
    unless_stuck(async || {
        let mut sides = Sides::new(&small());
        let (client, _server) = ready(&mut sides).await;
        cancel_send(&sides, &client, (client.clone(), held));
    });
    assert_eq!(gone.try_recv(), Err(mpsc::TryRecvError::Disconnected));
}

#[test]
fn an_owner_whose_drop_panics_stops_no_connection() {
    struct Explosive;
    impl Drop for Explosive {
        fn drop(&mut self) {
            panic!("the owner's drop fails");
        }
    }
    unless_stuck(async || {
        let mut sides = Sides::new(&small());
        let (client, _server) = ready(&mut sides).await;
        cancel_send(&sides, &client, Explosive);
        assert_eq!(client.post(Request::send(b"next").id(7)).await.unwrap().id(), 7);
    });
}

/// Aborts its connection at each chance that it gets.
struct Meddler(Arc<Connection>);

impl Wake for Meddler {
    fn wake(self: Arc<Self>) {
        self.0.abort();
    }
}

impl AsRef<[u8]> for Meddler {
    fn as_ref(&self) -> &[u8] {
        self.0.abort();
        b""
    }
}

impl Write for Meddler {
    fn write_str(&mut self, _: &str) -> std::fmt::Result {
        self.0.abort();
        Ok(())
    }
}

impl Subscriber for Meddler {
    fn enabled(&self, record: &Metadata<'_>) -> bool {
        record.target().starts_with("bareverbs::connect")
    }

    fn event(&self, _: &Event<'_>) {
        self.0.abort();
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[test]
fn a_logger_may_use_the_connection() {
    // Whether a record is wanted is cached for the whole process.
    if !is_alone() {
        return;
    }
    unless_stuck(async || {
        let mut sides = Sides::new(&small());
        let (_client, server) = ready(&mut sides).await;
        let server = Arc::new(server);
        let _logging = tracing::subscriber::set_default(Meddler(server.clone()));
        let mut stranger = tokio::net::TcpStream::connect(sides.listener.local_addr()).await.unwrap();
        stranger.write_all(b"nonsense").await.unwrap();
        assert_eq!(server.ended().await, Departure::Aborted);
    });
}

#[test]
fn a_waker_may_use_the_connection() {
    unless_stuck(async || {
        let mut sides = Sides::new(&small());
        let (client, server) = ready(&mut sides).await;
        let (waker, mut receiving) = (Waker::from(Arc::new(Meddler(client.clone()))), pin!(client.receive()));
        assert!(receiving.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
        server.send(b"wake up").await.unwrap();
        assert_eq!(client.ended().await, Departure::Aborted);
    });
}

#[test]
fn a_payload_may_use_the_connection() {
    unless_stuck(async || {
        let mut sides = Sides::new(&small());
        let (client, _server) = ready(&mut sides).await;
        assert_says(client.send(&Meddler(client.clone())).await.unwrap_err(), "aborted");
    });
}

#[test]
fn a_formatter_may_use_the_connection() {
    unless_stuck(async || {
        let mut sides = Sides::new(&small());
        let (client, _server) = ready(&mut sides).await;
        write!(Meddler(client.clone()), "{:?}", sides.connector).unwrap();
        assert_eq!(client.ended().await, Departure::Aborted);
    });
}
