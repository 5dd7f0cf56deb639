//! Requests that change a [`Card`]'s keys: registering pages, binding its window, invalidating it, and changing rights.

use hwmodel::cmd::{MTT_READ, MTT_WRITE};
use hwmodel::context::{ANY_QPN, Mkc, ServiceType};
use hwmodel::wqe::*;
use hwmodel::{Mkey, PAGE_SIZE};

use crate::Reached;
use crate::card::{Bus, Card, DATA, LISTS, WHOLE_PAGE, iova};
use crate::input::Input;
use crate::work::{OPCODES, Quality, Request};

const RIGHTS: [KeyField; 4] = [KeyField::LW, KeyField::RR, KeyField::RW, KeyField::A];

fn control(flags: u8, fields: &[KeyField]) -> UmrSegment {
    *UmrSegment::new().set_flags(flags).set_mkey_mask(fields.iter().map(|field| field.0).sum())
}

fn umr(key: Mkey, control: UmrSegment, values: Mkc, list: &[u8], aim: Reached) -> Request {
    let segments = [&control.0, &values.0[..], list].concat();
    Request { opcode: SendOpcode::UMR, immediate: key.0, segments, aim }
}

/// Mostly all of them.
fn rights(input: &mut Input) -> Mkc {
    let mut granted = || !input.one_in(16);
    *Mkc::new().set_lw(granted()).set_rr(granted()).set_rw(granted()).set_a(granted())
}

impl<B: Bus> Card<B> {
    pub fn key_change(&mut self, input: &mut Input, queue: usize) -> Request {
        let has_fre = self.services[queue] == ServiceType::REG_UMR;
        match (input.below(4), self.shown.is_some()) {
            (3, shown) if has_fre || shown => umr(
                if has_fre { self.changing_key } else { self.window },
                control(UMR_NEEDS_LIVE_KEY, &RIGHTS),
                rights(input),
                &[],
                Reached::KEY_CHANGE,
            ),
            (0..2, true) if queue < 2 => {
                self.shown = None;
                let send = self.transfer(input, queue, SendOpcode::SEND_INVAL);
                Request { immediate: self.window.0, aim: send.aim | Reached::INVALIDATION, ..send }
            }
            (2, true) => {
                self.shown = None;
                let free = *Mkc::new().set_free(true).set_qpn(ANY_QPN);
                umr(self.window, control(0, &[KeyField::FREE, KeyField::QPN]), free, &[], Reached::empty())
            }
            _ => self.bind(input, queue),
        }
    }

    /// Shows the start or the end of the data, so that the guards lie just beyond.
    fn bind(&mut self, input: &mut Input, queue: usize) -> Request {
        let len = input.pick(&[1024, DATA.end - DATA.start]);
        let (start, under) =
            (input.pick(&[0, DATA.start, len.wrapping_neg() - 8]), [DATA.start, DATA.end - len]);
        // The window itself is among the keys, and so are the stale entries that Linux leaves after the last.
        let (mut ranges, under) = (Vec::new(), input.pick(&under));
        let cuts = [0, input.pick(&[0, 1, 8]), input.pick(&[8, 13, 300]), len];
        for (&from, &to) in cuts.iter().zip(&cuts[1..]) {
            let key =
                if input.one_in(16) { self.window } else { input.pick(&[self.data_key, self.changing_key]) };
            ranges.extend(
                DataSegment::new().set_byte_count((to - from) as u32).set_addr(under + from).set_lkey(key).0,
            );
        }
        ranges.resize(input.pick(&[1, 2]) * UMR_LIST_UNIT, input.pick(&[0, 0xff]));
        let owner = if input.one_in(4) { self.queues[self.partner(queue)].qpn } else { ANY_QPN };
        let values = *rights(input).set_qpn(owner).set_start_addr(start).set_length(len);
        let fields = [RIGHTS, [KeyField::FREE, KeyField::QPN, KeyField::START_ADDR, KeyField::LEN]];
        let flags = if self.shown.replace(start..start + len).is_some() { 0 } else { UMR_NEEDS_FREE_KEY };
        let (control, list, aim) = self.carry(input, control(flags, fields.as_flattened()), ranges);
        umr(self.window, control, values, &list, aim | Reached::WINDOW_BIND)
    }

    /// Puts a list in the WQE, or in memory with a pointer to it in the WQE.
    fn carry(
        &self,
        input: &mut Input,
        mut control: UmrSegment,
        list: Vec<u8>,
    ) -> (UmrSegment, Vec<u8>, Reached) {
        control.set_xlt_octowords((list.len() / SEGMENT_BYTES) as u16);
        if !input.one_in(3) {
            return (*control.set_flags(control.flags() | UMR_INLINE), list, Reached::empty());
        }
        // A waiting request may fetch a later one's list, so pages and ranges keep apart.
        let at = LISTS + usize::from(control.flags() & UMR_HAS_OFFSET != 0) * UMR_LIST_ALIGN as usize;
        self.memory.write(at, &list);
        let mut pointer = *DataSegment::new().set_lkey(self.lists_key).set_addr(iova(at).0);
        (control, pointer.set_byte_count(list.len() as u32).0.to_vec(), Reached::FETCHED_LIST)
    }

    /// Revokes the paged key, registers one page many times over in two parts, and uses it.
    pub fn register_pages(&mut self, input: &mut Input, queue: usize, quality: Quality) {
        let (key, page) = (self.paged_key, PAGE_SIZE as u64);
        let revoke =
            umr(key, control(0, &[KeyField::FREE]), *Mkc::new().set_free(true), &[], Reached::empty());
        self.submit(input, queue, revoke, Quality::Sound);
        let start = input.pick(&[0, page - 8, (20 * page).wrapping_neg()]);
        let len = input.pick(&[1024, 8 * page + 8, 16 * page - start % page]);
        let values = *rights(input).set_start_addr(start).set_length(len).set_log_page_size(12);
        let fields = [RIGHTS, [KeyField::FREE, KeyField::PAGE_SIZE, KeyField::START_ADDR, KeyField::LEN]];
        self.paged = Some(start..start + len);
        for (offset, fields, aim) in
            [(0, &[][..], Reached::empty()), (4, fields.as_flattened(), Reached::REGISTRATION)]
        {
            let allowed =
                if input.one_in(8) { input.pick(&[MTT_READ, MTT_WRITE, 0]) } else { MTT_READ | MTT_WRITE };
            let pages = (iova(WHOLE_PAGE).0 | allowed).to_be_bytes().repeat(UMR_LIST_UNIT / 8);
            let part = *control(UMR_HAS_OFFSET | UMR_NEEDS_FREE_KEY, fields).set_xlt_offset(offset);
            let (part, list, fetched) = self.carry(input, part, pages);
            let quality = input.pick(&[quality, Quality::Sound]);
            self.submit(input, queue, umr(key, part, values, &list, aim | fetched), quality);
        }
        let opcode = input.pick(&OPCODES[2..7]);
        let access = self.transfer(input, 1, opcode);
        self.submit(input, 1, access, Quality::Sound);
    }
}
