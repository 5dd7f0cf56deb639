//! A handshake on a byte stream, which stays its caller's.

use std::io::{Read, Write};
use std::time::Instant;

use super::frame::{self, READY, Reader};
use super::rdma_cm;
use crate::cm::endpoint::Endpoint;
use crate::cm::message::{ConnParams, ConnectInfo, Message, Reject};
use crate::cm::state_machine::{Event, Failure, Handshake, Mode, State};
use crate::error::ConnectError;

/// How messages are written as frames.
#[derive(Clone, Copy)]
pub enum Encoding {
    /// The Rust interface's. A request is an endpoint frame, `ReadyToUse` is `R`, and a reply is both. So a side
    /// sends the same bytes in every role, and a symmetric one can meet an active or a passive one.
    Native,
    /// Each message is an endpoint frame, with a header before the private data.
    RdmaCm {
        /// The port space.
        space: u16,
        /// This side's port. A listener has none until it chooses a device, and till then rejects with a text.
        port: Option<Endpoint>,
    },
}

/// Moves a handshake's messages to and from a stream.
pub struct Session {
    /// The state machine.
    pub handshake: Handshake,
    /// Its messages' form.
    pub encoding: Encoding,
    reader: Reader,
    unsent: Vec<u8>,
}

impl Session {
    /// With nothing read or written yet.
    pub fn new(handshake: Handshake, encoding: Encoding) -> Self {
        Self { handshake, encoding, reader: Reader::default(), unsent: Vec::new() }
    }

    /// Writes and reads until there is an event, or the stream would block. It reads nothing past that event's message.
    pub fn poll(&mut self, mut stream: impl Read + Write, now: Instant) -> Option<Event> {
        loop {
            if let Some(event) = self.handshake.poll_event() {
                return Some(event);
            } else if self.handshake.state() == State::Backoff {
                self.unsent.clear();
                return None;
            } else if !self.handshake.needs_carrier() {
                return None;
            }
            let received = match self.flush(&mut stream) {
                Ok(()) if self.is_sending() => return None,
                Ok(()) => self.receive(&mut stream).transpose()?,
                Err(error) => Err(error.into()),
            };
            match received {
                Ok(message) => self.handshake.handle_message(message, now),
                Err(failure) => self.handshake.handle_failure(failure, now),
            }
        }
    }

    /// Writes what the handshake has to send, until the stream would block.
    pub fn flush(&mut self, mut stream: impl Write) -> Result<(), ConnectError> {
        while let Some(message) = self.handshake.poll_transmit() {
            self.unsent.extend(self.encode(message));
        }
        while self.is_sending()
            && let Some(count) = frame::transferred(stream.write(&self.unsent))?
        {
            self.unsent.drain(..count);
        }
        Ok(())
    }

    /// Whether the last write left bytes unsent.
    pub fn is_sending(&self) -> bool {
        !self.unsent.is_empty()
    }

    fn encode(&self, message: Message) -> Vec<u8> {
        if let Encoding::RdmaCm { space, port: Some(port) } = self.encoding {
            let (endpoint, payload) = rdma_cm::encode(message, space, port);
            return frame::endpoint(&endpoint, &payload);
        }
        match message {
            Message::Request(info) => frame::endpoint(&info.endpoint, &info.private),
            Message::Reply(info) => [frame::endpoint(&info.endpoint, &info.private), vec![READY]].concat(),
            Message::ReadyToUse => vec![READY],
            Message::Reject(reject) => frame::rejection(&reject.private),
        }
    }

    fn receive(&mut self, stream: &mut impl Read) -> Result<Option<Message>, Failure> {
        let Encoding::RdmaCm { space, .. } = self.encoding else { return self.receive_native(stream) };
        if !self.reader.fill(stream)? {
            return Ok(None);
        }
        let (endpoint, payload) = self.reader.take().map_err(Failure::Endpoint)?;
        let datagram = self.handshake.mode() == Mode::Datagram;
        rdma_cm::decode(endpoint, &payload, space, datagram).map(Some).ok_or(Failure::Unexpected)
    }

    /// The bytes do not say which message they are, so that follows from the state.
    fn receive_native(&mut self, stream: &mut impl Read) -> Result<Option<Message>, Failure> {
        let is_reply = match self.handshake.state() {
            State::AwaitingRequest => false,
            State::RequestSent => self.handshake.mode() != Mode::Symmetric,
            _ => return Ok(frame::read_ready(stream)?.then_some(Message::ReadyToUse)),
        };
        let is_whole = match self.reader.fill(stream) {
            Err(ConnectError::Rejected(text)) => {
                return Ok(Some(Message::Reject(Reject { reason: Reject::CONSUMER, private: text.into() })));
            }
            filled => filled? && (!is_reply || frame::read_ready(stream)?),
        };
        if !is_whole {
            return Ok(None);
        }
        let (endpoint, private) = self.reader.take().map_err(Failure::Endpoint)?;
        let info = ConnectInfo { endpoint, params: ConnParams::default(), private };
        Ok(Some(if is_reply { Message::Reply(info) } else { Message::Request(info) }))
    }
}
