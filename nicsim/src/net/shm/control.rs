//! Requests to a running function. One goes to the function's socket, with a socket for the answer.

use std::fmt::Write;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;
use std::time::{Duration, Instant};

use rustix::net::SendFlags;

use super::{PresencePage, RunningFunction, ShmPort};
use crate::error::Error;
use crate::port::Stats;
use crate::sys::ipc;

const PATIENCE: Duration = Duration::from_secs(5);
const MAX_ANSWER: usize = 1 << 17;
/// Starts the line of a fault rule. Those of counters have only a value and a name.
const RULE: &str = "rule ";

/// The whole message. A ring's offer is longer.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Request {
    Stats = 1,
    LinkUp,
    LinkDown,
}

impl Request {
    pub(super) fn of(message: &[u8]) -> Option<Self> {
        [Self::Stats, Self::LinkUp, Self::LinkDown].into_iter().find(|&request| message == [request as u8])
    }
}

impl ShmPort {
    /// Lets `serve` carry out the requests that have come. Each is answered with the function's counters.
    pub(crate) fn answer_requests(&mut self, mut serve: impl FnMut(&Self, Request) -> Stats) {
        for (request, asker) in std::mem::take(&mut self.inbound.requests) {
            let (stats, mut answer) = (serve(self, request), String::new());
            for (prefix, counts) in [("", stats.counters), (RULE, stats.faults)] {
                for (name, value) in counts {
                    let _ = writeln!(answer, "{prefix}{value} {}", name.replace('\n', " "));
                }
            }
            // The asker may have given up.
            let _ = rustix::net::send(asker, answer.as_bytes(), SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
    }
}

impl RunningFunction {
    /// What it has counted so far.
    pub fn stats(&self) -> Result<Stats, Error> {
        self.ask(Request::Stats)
    }

    /// Plugs its cable in or pulls it out, and waits until that is done.
    pub fn set_link(&self, up: bool) -> Result<(), Error> {
        self.ask(if up { Request::LinkUp } else { Request::LinkDown }).map(drop)
    }

    fn ask(&self, request: Request) -> Result<Stats, Error> {
        let answer = self.exchange(request).map_err(|error| match error.kind() {
            _ if PresencePage::is_gone(&self.presence) => Error::FunctionGone { name: self.name.clone() },
            io::ErrorKind::WouldBlock => Error::NoAnswer { name: self.name.clone(), process: self.process },
            _ => Error::system(format!("reach the function {}", self.name))(error),
        })?;
        let mut stats = Stats::default();
        for line in String::from_utf8_lossy(&answer).lines() {
            let (counts, line) =
                line.strip_prefix(RULE).map_or((&mut stats.counters, line), |line| (&mut stats.faults, line));
            counts.extend(
                line.split_once(' ').and_then(|(value, name)| Some((name.to_owned(), value.parse().ok()?))),
            );
        }
        Ok(stats)
    }

    fn exchange(&self, request: Request) -> io::Result<Vec<u8>> {
        let presence = PresencePage::open(&self.presence)?;
        let (ours, theirs) = UnixDatagram::pair()?;
        let theirs = File::from(OwnedFd::from(theirs));
        ipc::send_file(&UnixDatagram::unbound()?, &self.socket, &[request as u8], &theirs)?;
        presence.notify();
        presence.parker().kick();
        // It looks up now and then, to notice a function that has ended.
        ours.set_read_timeout(Some(PATIENCE / 100))?;
        let (mut answer, start) = (vec![0; MAX_ANSWER], Instant::now());
        loop {
            match ours.recv(&mut answer) {
                Ok(len) => return Ok(answer[..len].to_vec()),
                Err(_) if start.elapsed() < PATIENCE && !PresencePage::is_gone(&self.presence) => {}
                Err(error) => return Err(error),
            }
        }
    }
}
