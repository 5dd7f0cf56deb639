//! How a session sends messages: at once if nothing is in the way, and otherwise from its queue.

use std::task::Poll;
use std::time::Duration;

use super::Session;
use crate::rails::protocol::choice::{self, turn_cost};
use crate::rails::protocol::frame::{self, EAGER_LIMIT, Frame, Receipt};
use crate::rails::protocol::net::{Net, RailId};
use crate::rails::protocol::path::{LinkState, Path};
use crate::rails::protocol::{Context, Posting};
use crate::verbs::Remote;

/// How a link took a message.
#[derive(Clone, Copy)]
struct Sent {
    sequence: u64,
    /// The bytes of it that were in the frame.
    len: usize,
    delay_ack: bool,
    bare: bool,
}

/// What the frame of a message can tell the peer.
#[derive(Clone, Copy)]
struct Piggyback {
    receipt: Receipt,
    /// The peer may be waiting for that receipt.
    news: bool,
}

#[inline(always)]
fn offer_small<N: Net>(
    cx: &mut Context<N>,
    link: &LinkState,
    Piggyback { receipt, news }: Piggyback,
    (sequence, bytes): (u64, &[u8]),
) -> Option<Sent> {
    if receipt.delay_ack && frame::is_bare(bytes) && sequence == link.next_out && !news && !link.must_ack() {
        let sent = Sent { sequence, len: bytes.len(), delay_ack: true, bare: true };
        return cx.net.send(link.id, &[], bytes).then_some(sent);
    }
    offer(cx, link, receipt, (sequence, &Frame::Small { sequence, bytes }))
}

#[inline(always)]
fn offer<N: Net>(
    cx: &mut Context<N>,
    link: &LinkState,
    receipt: Receipt,
    (sequence, frame): (u64, &Frame),
) -> Option<Sent> {
    let body = frame.write(Receipt { seen: link.seen, ..receipt }, &mut cx.head);
    let sent = Sent { sequence, len: body.len(), delay_ack: receipt.delay_ack, bare: false };
    cx.net.send(link.id, &cx.head, body).then_some(sent)
}

/// The keys by which the peer can pull a message, or None while some are still worth waiting for.
fn keys_to<N: Net>(net: &mut N, paths: &[Path], source: &mut N::Source) -> Option<Vec<(RailId, Remote)>> {
    let all_slow = choice::all_slow(net, paths);
    let (mut keys, mut is_pending, mut has_one) = (Vec::new(), false, false);
    for path in paths {
        if net.is_slow(path.local) && !all_slow {
            continue;
        }
        match net.expose(path.local, source) {
            Poll::Ready(key) => {
                keys.extend(key.map(|key| (path.local, key)));
                has_one |= path.up_link().is_some();
            }
            Poll::Pending => is_pending = true,
        }
    }
    (!is_pending || all_slow && has_one).then_some(keys)
}

impl<N: Net> Session<N> {
    #[inline(always)]
    fn piggyback(&self, sequence: u64) -> Piggyback {
        Piggyback {
            receipt: Receipt { delay_ack: sequence >= self.outbound.awaited, ..self.receipt() },
            news: self.news,
        }
    }

    /// The frame goes first. Reading the clock and recording it overlap its flight.
    #[inline(always)]
    pub fn post(
        &mut self,
        cx: &mut Context<N>,
        message: impl AsRef<[u8]> + Into<N::Source>,
        Posting { node, awaited }: Posting,
        clock: impl FnOnce() -> Duration,
    ) {
        let (sequence, bytes) = (self.outbound.posted(), message.as_ref());
        if awaited {
            self.outbound.awaited = sequence + 1;
        }
        let mut sent = None;
        if bytes.len() <= EAGER_LIMIT
            && self.outbound.is_clear()
            && let Some(index) = choice::for_message(&self.paths, |path| cx.net.distance(path.local, node))
            && let Some(link) = &self.paths[index].link
        {
            sent =
                offer_small(cx, link, self.piggyback(sequence), (sequence, bytes)).map(|sent| (index, sent));
        }
        cx.now = clock();
        self.outbound.push(message.into(), node);
        self.peer.set_posted(sequence + 1);
        match sent {
            Some((index, sent)) => self.note_message(cx, index, sent),
            None => self.wake(cx, Duration::ZERO),
        }
        if awaited {
            self.hurry(cx, sequence + 1);
        }
    }

    /// Asks for prompt receipts for the first `count` messages.
    pub fn hurry(&mut self, cx: &mut Context<N>, count: u64) {
        self.outbound.awaited = self.outbound.awaited.max(count);
        if self.paths.iter().filter_map(Path::up_link).any(|link| !link.full && link.needs_hurrying(count)) {
            self.wake(cx, Duration::ZERO);
        }
    }

    pub(super) fn send_messages(&mut self, cx: &mut Context<N>) {
        // Firmware makes the keys of later messages while earlier ones are under way.
        while let Some(source) = self.outbound.look_ahead(self.advert.window) {
            keys_to(&mut cx.net, &self.paths, source);
        }
        while let Some(sequence) = self.outbound.next(self.advert.window) {
            let piggyback = self.piggyback(sequence);
            let message = self.outbound.get(sequence).expect("it is next");
            let distance = |path: &Path| cx.net.distance(path.local, message.node);
            let Some(index) = choice::for_message(&self.paths, distance) else { return };
            let link = self.paths[index].link.as_ref().expect("it was chosen");
            let sent = match message.source.as_ref().len() {
                ..=EAGER_LIMIT => offer_small(cx, link, piggyback, (sequence, message.source.as_ref())),
                len => {
                    if message.keys.is_none() {
                        message.keys = keys_to(&mut cx.net, &self.paths, &mut message.source);
                    }
                    let Some(keys) = message.keys.clone() else { return };
                    let frame = Frame::Large { sequence, len, keys };
                    offer(cx, link, Receipt { delay_ack: false, ..piggyback.receipt }, (sequence, &frame))
                }
            };
            match sent {
                Some(sent) => self.note_message(cx, index, sent),
                None => self.link(index).note_refusal(cx.now),
            }
        }
    }

    #[inline]
    fn note_message(
        &mut self,
        cx: &mut Context<N>,
        index: usize,
        Sent { sequence, len, delay_ack, bare }: Sent,
    ) {
        let path = &mut self.paths[index];
        path.message_turn += turn_cost(path, 1);
        path.status.sent_bytes += len as u64;
        let link = self.link(index);
        link.note_sent(delay_ack, cx.now);
        link.messages.push_back((link.sent, sequence));
        link.next_out = sequence + 1;
        let suspect_at = link.suspect_at(&cx.limits);
        if !bare {
            link.note_receipt_sent();
            self.note_receipt_sent();
        }
        self.outbound.mark_sent(sequence);
        self.wake(cx, suspect_at);
    }
}
