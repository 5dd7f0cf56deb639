//! Changes that work requests make to memory keys: registration, new rights and domains, binds, and invalidation.

use std::borrow::Cow;

use hwmodel::context::{ACCESS_MODE_KLMS, ACCESS_MODE_MEMIC, ACCESS_MODE_PA, ANY_QPN, Mkc, Qpc, ServiceType};
use hwmodel::wqe::{
    KeyField, SEGMENT_BYTES, UMR_HAS_OFFSET, UMR_LIST_UNIT, UMR_NEEDS_FREE_KEY, UMR_NEEDS_LIVE_KEY,
    UMR_NEEDS_OWN_KEY, UmrSegment,
};
use hwmodel::{Mkey, OpenEnum};

use super::{AccessCause, AccessError, Memory, MkeyContext, Translations};

/// The bits of `log_page_size` that [`KeyField::PAGE_SIZE`] sets. The sixth has a mask bit that is not offered.
const PAGE_SIZE_BITS: u8 = 0x1f;

/// What a UMR (user-mode memory registration) WQE asks for.
pub(crate) struct Umr<'a> {
    pub(crate) key: Mkey,
    pub(crate) control: UmrSegment,
    pub(crate) values: Mkc,
    pub(crate) translations: Cow<'a, [u8]>,
}

impl Umr<'_> {
    fn sets(&self, field: KeyField) -> bool {
        self.control.mkey_mask() & field.0 != 0
    }

    fn has(&self, flag: u8) -> bool {
        self.control.flags() & flag != 0
    }

    fn applied_to(&self, old: Mkc) -> Mkc {
        let from = |field| if self.sets(field) { self.values } else { old };
        let mut new = old;
        new.set_free(from(KeyField::FREE).free()).set_pd(from(KeyField::PD).pd());
        new.set_mkey_7_0(from(KeyField::KEY).mkey_7_0()).set_qpn(from(KeyField::QPN).qpn());
        new.set_start_addr(from(KeyField::START_ADDR).start_addr()).set_length(from(KeyField::LEN).length());
        new.set_length64(from(KeyField::LEN).length64()).set_en_rinval(from(KeyField::EN_RINVAL).en_rinval());
        new.set_log_page_size(
            old.log_page_size() & !PAGE_SIZE_BITS
                | from(KeyField::PAGE_SIZE).log_page_size() & PAGE_SIZE_BITS,
        );
        new.set_small_fence_on_rdma_read_response(
            from(KeyField::SMALL_FENCE).small_fence_on_rdma_read_response(),
        );
        new.set_lr(from(KeyField::LR).lr()).set_lw(from(KeyField::LW).lw());
        *new.set_rr(from(KeyField::RR).rr()).set_rw(from(KeyField::RW).rw()).set_a(from(KeyField::A).a())
    }

    /// Where in the key's list the translations go, in bytes.
    fn position(&self, key: &Mkc) -> Result<usize, String> {
        let (control, len) = (self.control, self.translations.len() as u64);
        let at = (u64::from(control.xlt_offset_47_16()) << 16 | u64::from(control.xlt_offset()))
            * SEGMENT_BYTES as u64;
        let room = Translations::room(key);
        Err(match () {
            () if at != 0 && !self.has(UMR_HAS_OFFSET) => {
                "xlt_offset lacks its flag, and signatures are not offered".into()
            }
            () if len == 0 => return Ok(0),
            () if !(at | len).is_multiple_of(UMR_LIST_UNIT as u64) => {
                format!("{len} bytes of list at offset {at} are not whole units of {UMR_LIST_UNIT}")
            }
            () if at + len > room => {
                format!("{len} bytes of list at offset {at} overrun its room for {room}")
            }
            () => return Ok(at as usize),
        })
    }
}

impl Memory {
    /// Changes a key of the queue pair's domain. One that is only for UMRs may change any key, and move it.
    #[cold]
    pub(crate) fn apply_umr(&mut self, qp: &Qpc, change: &Umr<'_>) -> Result<(), AccessError> {
        // The variant is not compared: it is among the things that change.
        let missing = || AccessCause::NoSuchKey(change.key);
        let key = self.keys.table().get(change.key.index()).ok_or_else(missing)?;
        let (old, new) = (key.context(), change.applied_to(key.context()));
        let (at, growth) =
            self.check_umr(qp, change, key).map_err(|why| AccessCause::Unchangeable(change.key, why))?;
        let key = self.keys.table_mut().get_mut(change.key.index()).ok_or_else(missing)?;
        if !change.translations.is_empty() {
            key.details.list.load(&new, at, &change.translations);
        }
        key.set_context(new);
        self.list_bytes += growth;
        self.pds.retain(new.pd());
        self.pds.release(old.pd());
        Ok(())
    }

    /// Where the translations go and how many bytes they add to the list, or why the change is refused.
    fn check_umr(&self, qp: &Qpc, change: &Umr<'_>, key: &MkeyContext) -> Result<(usize, usize), String> {
        let (old, new) = (key.context(), change.applied_to(key.context()));
        let known = KeyField::VALUES.iter().fold(0, |mask, (_, bit)| mask | bit);
        let moves = !change.translations.is_empty()
            || [KeyField::START_ADDR, KeyField::LEN, KeyField::PAGE_SIZE]
                .into_iter()
                .any(|field| change.sets(field));
        let foreign = qp.st() != ServiceType::REG_UMR && [old.pd(), new.pd()] != [qp.pd(); 2];
        let objections = [
            (!old.umr_en(), "it was made without umr_en"),
            (foreign, "it belongs to another protection domain"),
            (self.pds.get(new.pd()).is_none(), "the new protection domain does not exist"),
            (change.has(UMR_NEEDS_FREE_KEY) && !old.free(), "it is not free"),
            (change.has(UMR_NEEDS_LIVE_KEY) && old.free(), "it is free"),
            (change.has(UMR_NEEDS_OWN_KEY) && old.qpn() != self.iommu.serving, "it is not this queue pair's"),
            (change.control.mkey_mask() & !known != 0, "mkey_mask names a field that is not offered"),
            (
                moves && matches!(old.access_mode(), ACCESS_MODE_PA | ACCESS_MODE_MEMIC),
                "a physical key cannot be given other memory",
            ),
            // A program could otherwise name any IOVA, write to pages that were pinned for reading, or spoil a key
            // that Linux will give to another program.
            (
                old.access_mode() != ACCESS_MODE_KLMS && !qp.fre(),
                "only a queue pair with fre, as the kernel's have, can change a key that has no KLMs",
            ),
        ];
        if let Some((_, why)) = objections.into_iter().find(|&(holds, _)| holds) {
            return Err(why.into());
        }
        MkeyContext::check_shape(&new)?;
        let at = change.position(&old)?;
        let growth = (at + change.translations.len()).saturating_sub(key.list_bytes());
        self.check_list_space(growth).map(|()| (at, growth))
    }

    /// Frees a key, because a peer's send has named it.
    #[cold]
    pub(crate) fn invalidate(&mut self, pd: u32, key: Mkey) -> Result<(), AccessError> {
        let found = self.keys.table_mut().get_mut(key.index());
        let found = found.filter(|found| found.context().mkey_7_0() == key.variant());
        let found = found.ok_or(AccessCause::NoSuchKey(key))?;
        let mut context = found.context();
        Err(AccessError::from(match () {
            () if context.pd() != pd => AccessCause::OtherDomain(key),
            () if ![ANY_QPN, self.iommu.serving].contains(&context.qpn()) => AccessCause::OtherQueuePair(key),
            () if !context.en_rinval() => {
                AccessCause::Unchangeable(key, "it is registered without en_rinval".into())
            }
            () => {
                found.set_context(*context.set_free(true).set_qpn(ANY_QPN));
                return Ok(());
            }
        }))
    }
}
