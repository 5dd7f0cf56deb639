//! A listener's TCP side alone, for an owner that answers clients itself and keeps their sockets.

use std::io;
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsRawFd, RawFd};
use std::time::Instant;

use super::door::{Door, Outcome};
use super::{Applicant, Bell, HubOptions};
use crate::Endpoint;
use crate::sys::CloseOnFork;

/// Takes in clients until each has sent a whole greeting. Those that send nonsense or nothing never show.
pub struct Reception {
    door: Door,
    bell: Bell,
}

/// A client whose greeting has been read.
pub struct Arrival {
    /// Its socket, which does not block.
    pub stream: CloseOnFork<TcpStream>,
    /// Its queue pair.
    pub endpoint: Endpoint,
    /// Its private data.
    pub private: Vec<u8>,
}

impl Reception {
    /// Serves `socket`, with a [`Listener`](crate::Listener)'s default limits.
    pub fn new(socket: CloseOnFork<TcpListener>) -> io::Result<Self> {
        let bell = Bell::new()?;
        Ok(Self { door: Door::new(socket, &HubOptions::default(), &bell)?, bell })
    }

    /// Never blocks. Call it whenever the descriptor is readable.
    pub fn arrivals(&mut self) -> io::Result<Vec<Arrival>> {
        let now = Instant::now();
        let outcomes = self.door.serve(&self.bell, now)?;
        let arrivals = outcomes.into_iter().filter_map(|outcome| match outcome {
            Outcome::Applied(Applicant { id, endpoint, private, .. }) => {
                Some(Arrival { stream: self.door.release(id, &self.bell)?, endpoint, private })
            }
            _ => None,
        });
        let arrivals = arrivals.collect();
        self.bell.hush(now);
        self.door.next_deadline().into_iter().for_each(|deadline| self.bell.ring_by(deadline));
        Ok(arrivals)
    }
}

impl AsRawFd for Reception {
    fn as_raw_fd(&self) -> RawFd {
        self.bell.as_raw_fd()
    }
}
