//! Requests that change a [`Card`]'s keys: binding its window, invalidating it, and changing rights.

use hwmodel::Mkey;
use hwmodel::context::{ANY_QPN, Mkc};
use hwmodel::wqe::*;

use crate::Reached;
use crate::card::{Bus, Card, DATA};
use crate::input::Input;
use crate::work::Request;

const RIGHTS: [KeyField; 4] = [KeyField::LW, KeyField::RR, KeyField::RW, KeyField::A];

fn umr(key: Mkey, flags: u8, fields: &[KeyField], values: Mkc, range: &[u8], aim: Reached) -> Request {
    let mut control = *UmrSegment::new().set_flags(UMR_INLINE | flags);
    control.set_mkey_mask(fields.iter().map(|field| field.0).sum());
    control.set_klm_octowords((range.len() / SEGMENT_BYTES) as u16);
    let segments = [&control.0, &values.0[..], range].concat();
    Request { opcode: SendOpcode::UMR, immediate: key.0, segments, aim }
}

/// Mostly all of them.
fn rights(input: &mut Input) -> Mkc {
    let mut granted = || !input.one_in(16);
    *Mkc::new().set_lw(granted()).set_rr(granted()).set_rw(granted()).set_a(granted())
}

impl<B: Bus> Card<B> {
    pub fn key_change(&mut self, input: &mut Input, queue: usize) -> Request {
        match (input.below(4), self.shown.is_some()) {
            (3, _) => {
                umr(self.changing_key, UMR_NEEDS_LIVE_KEY, &RIGHTS, rights(input), &[], Reached::KEY_CHANGE)
            }
            (0..2, true) if queue < 2 => {
                self.shown = None;
                let send = self.transfer(input, queue, SendOpcode::SEND_INVAL);
                Request { immediate: self.window.0, aim: send.aim | Reached::INVALIDATION, ..send }
            }
            (2, true) => {
                self.shown = None;
                let free = *Mkc::new().set_free(true).set_qpn(ANY_QPN);
                umr(self.window, 0, &[KeyField::FREE, KeyField::QPN], free, &[], Reached::empty())
            }
            _ => self.bind(input, queue),
        }
    }

    /// Shows the start or the end of the data, so that the guards lie just beyond.
    fn bind(&mut self, input: &mut Input, queue: usize) -> Request {
        let len = input.pick(&[1024, DATA.end - DATA.start]);
        let (start, under) =
            (input.pick(&[0, DATA.start, len.wrapping_neg() - 8]), [DATA.start, DATA.end - len]);
        let mut range = *DataSegment::new().set_byte_count(len as u32).set_addr(input.pick(&under));
        range.set_lkey(input.pick(&[self.data_key, self.changing_key]));
        let owner = if input.one_in(4) { self.queues[self.partner(queue)].qpn } else { ANY_QPN };
        let values = *rights(input).set_qpn(owner).set_start_addr(start).set_length(len);
        let fields = [RIGHTS, [KeyField::FREE, KeyField::QPN, KeyField::START_ADDR, KeyField::LEN]];
        let flags = if self.shown.replace(start..start + len).is_some() { 0 } else { UMR_NEEDS_FREE_KEY };
        let ranges = [range.0, [0; _], [0; _], [0; _]];
        umr(self.window, flags, fields.as_flattened(), values, ranges.as_flattened(), Reached::WINDOW_BIND)
    }
}
