//! The channel, apart from RDMA, over which the two sides agree on each test: JSON, one message a line.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::support::failure::{Failure, Outcome};
use crate::support::tcp;

const VERSION_LINE: &str = "bareverbs bench 3";
/// How a failure that the other side reported begins.
pub const PEER_FAILED: &str = "the peer failed";
pub const GARBLED: &str = "the peer does not speak as `bareverbs bench` does";
const LONGEST_MESSAGE: u64 = 16 << 10;
const VERSION_TIMEOUT: Duration = Duration::from_secs(10);
/// Long enough for the peer to pin and fill gigabytes.
const REPLY_TIMEOUT: Duration = Duration::from_secs(120);

trait Socket: Read + Write + Send {}
impl<T: Read + Write + Send> Socket for T {}

pub struct Control(BufReader<Box<dyn Socket>>);

impl Control {
    pub fn local(stream: UnixStream) -> Outcome<Self> {
        stream.set_read_timeout(Some(REPLY_TIMEOUT))?;
        Ok(Self(BufReader::new(Box::new(stream))))
    }

    pub fn on_stdin() -> Outcome<Self> {
        Self::local(io::stdin().as_fd().try_clone_to_owned()?.into())
    }

    /// Waits for a client. Any other connection, such as a port probe, is ignored.
    pub fn listen(address: &str) -> Outcome<Self> {
        let listener = tcp::listen(address)?;
        loop {
            let (stream, caller) = listener.accept()?;
            match Self::check_version(stream) {
                Ok(control) => return Ok(control),
                Err(failure) => {
                    tracing::warn!(target: "bareverbs::bench::control", "ignoring {caller}: {failure}")
                }
            }
        }
    }

    pub fn connect(address: &str) -> Outcome<Self> {
        Self::check_version(tcp::connect(address, "bench")?)
            .map_err(|failure| Failure::new(format!("{address}: {failure}")))
    }

    fn check_version(stream: TcpStream) -> Outcome<Self> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(VERSION_TIMEOUT))?;
        let mut control = Self(BufReader::new(Box::new(stream.try_clone()?)));
        if control.exchange(&VERSION_LINE.to_owned())? != VERSION_LINE {
            return Err(Failure::new(
                "the peer is another version of `bareverbs bench`; run the same on both sides",
            ));
        }
        stream.set_read_timeout(Some(REPLY_TIMEOUT))?;
        Ok(control)
    }

    pub fn send(&mut self, message: &impl Serialize) -> Outcome {
        self.write_line(&Ok::<_, ()>(message))
    }

    /// Tells the peer, if it still listens, why this side is giving up.
    pub fn abort(&mut self, failure: &Failure) {
        let _ = self.write_line(&Err::<(), _>(failure.to_string()));
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> Outcome<T> {
        let mut line = Vec::new();
        if (&mut self.0).take(LONGEST_MESSAGE).read_until(b'\n', &mut line).map_err(lost)? == 0 {
            return Err(lost(ErrorKind::UnexpectedEof.into()));
        }
        match serde_json::from_slice::<Result<T, String>>(&line) {
            Ok(Ok(message)) => Ok(message),
            Ok(Err(reason)) => {
                Err(Failure::new(format!("{PEER_FAILED}: {}", reason.replace(char::is_control, " "))))
            }
            Err(_) => Err(Failure::new(GARBLED)),
        }
    }

    /// Sends `mine`, and returns the peer's.
    pub fn exchange<T: Serialize + DeserializeOwned>(&mut self, mine: &T) -> Outcome<T> {
        // A peer that has gone may have left its reason, which says more than a broken pipe.
        let sent = self.send(mine);
        let theirs = self.receive()?;
        sent.map(|()| theirs)
    }

    fn write_line(&mut self, message: &impl Serialize) -> Outcome {
        let line = serde_json::to_string(message)? + "\n";
        self.0.get_mut().write_all(line.as_bytes()).map_err(lost)
    }
}

fn lost(error: io::Error) -> Failure {
    Failure::new(match error.kind() {
        ErrorKind::WouldBlock | ErrorKind::TimedOut => "the peer does not answer".to_owned(),
        ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => {
            "the peer has gone".to_owned()
        }
        _ => format!("cannot reach the peer: {error}"),
    })
}
