//! A handshake on a byte stream, which stays its caller's.

use std::io::{Read, Write};
use std::time::Instant;

use super::frame::{self, READY, Reader};
use crate::cm::message::{ConnParams, ConnectInfo, Message, Reject};
use crate::cm::state_machine::{Event, Failure, Handshake, Mode, State};
use crate::error::ConnectError;

/// Moves a handshake's messages to and from a stream.
///
/// A request is an endpoint frame, `ReadyToUse` is `R`, and a reply is both. So a side sends the same bytes in every
/// role, and a symmetric one can meet an active or a passive one.
pub(crate) struct Session {
    pub(crate) handshake: Handshake,
    reader: Reader,
    unsent: Vec<u8>,
}

fn encode(message: Message) -> Vec<u8> {
    match message {
        Message::Request(info) => frame::endpoint(&info.endpoint, &info.private),
        Message::Reply(info) => [frame::endpoint(&info.endpoint, &info.private), vec![READY]].concat(),
        Message::ReadyToUse => vec![READY],
        Message::Reject(reject) => frame::rejection(&reject.private),
        // Nothing is lost, and the stream is closed long before the connection.
        Message::Received(_) | Message::DisconnectRequest | Message::DisconnectReply => Vec::new(),
    }
}

impl Session {
    pub(crate) fn new(handshake: Handshake) -> Self {
        Self { handshake, reader: Reader::default(), unsent: Vec::new() }
    }

    /// Writes and reads until there is an event, or the stream would block. It reads nothing past that event's message.
    pub(crate) fn poll(&mut self, mut stream: impl Read + Write, now: Instant) -> Option<Event> {
        loop {
            if let Some(event) = self.handshake.poll_event() {
                return Some(event);
            } else if self.handshake.state().is_over() {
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
    pub(crate) fn flush(&mut self, mut stream: impl Write) -> Result<(), ConnectError> {
        while let Some(message) = self.handshake.poll_transmit() {
            self.unsent.extend(encode(message));
        }
        while self.is_sending()
            && let Some(count) = frame::transferred(stream.write(&self.unsent))?
        {
            self.unsent.drain(..count);
        }
        Ok(())
    }

    /// Whether the last write left bytes unsent.
    pub(crate) fn is_sending(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// The bytes do not say which message they are, so that follows from the state.
    fn receive(&mut self, stream: &mut impl Read) -> Result<Option<Message>, Failure> {
        let is_reply = match self.handshake.state() {
            State::AwaitingRequest => false,
            State::RequestSent => self.handshake.mode() != Mode::Symmetric,
            _ => return Ok(frame::read_ready(stream)?.then_some(Message::ReadyToUse)),
        };
        let is_whole = match self.reader.fill(stream) {
            Err(ConnectError::Rejected(text)) => {
                return Ok(Some(Message::Reject(Reject::with_data(text.as_bytes()))));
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
