//! Changes that work requests make to memory keys: new rights and domains, window binds, and invalidation.

use hwmodel::context::{ANY_QPN, Mkc};
use hwmodel::wqe::{
    DataSegment, KeyField, UMR_INLINE, UMR_NEEDS_FREE_KEY, UMR_NEEDS_LIVE_KEY, UMR_NEEDS_OWN_KEY, UmrSegment,
};
use hwmodel::{Layout, Mkey, OpenEnum};

use super::{AccessCause, AccessError, Memory};

/// What a UMR (user-mode memory registration) WQE asks for.
pub(crate) struct Umr<'a> {
    pub(crate) key: Mkey,
    pub(crate) control: UmrSegment,
    pub(crate) values: Mkc,
    pub(crate) translations: &'a [u8],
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
        new.set_lr(from(KeyField::LR).lr()).set_lw(from(KeyField::LW).lw());
        *new.set_rr(from(KeyField::RR).rr()).set_rw(from(KeyField::RW).rw()).set_a(from(KeyField::A).a())
    }

    /// The one range that the change binds a window to, if it brings any.
    fn range(&self) -> Result<Option<DataSegment>, &'static str> {
        if self.control.klm_octowords() == 0 {
            return Ok(None);
        }
        match self.translations.split_at_checked(DataSegment::SIZE) {
            Some((first, rest))
                if self.has(UMR_INLINE)
                    && self.control.translation_offset() == 0
                    && rest.iter().all(|&byte| byte == 0) =>
            {
                Ok(Some(DataSegment::from_prefix(first)))
            }
            _ => Err("only one range, carried in the WQE, is offered"),
        }
    }
}

impl Memory {
    /// Changes a key of the domain `pd`. A queue pair without a domain may change any key, and move it.
    #[cold]
    pub(crate) fn apply_umr(&mut self, pd: Option<u32>, change: &Umr<'_>) -> Result<(), AccessError> {
        // The variant is not compared: it is among the things that change.
        let key = self.keys.get_mut(change.key.index()).ok_or(AccessCause::NoSuchKey(change.key))?;
        let refused = |why| AccessError::from(AccessCause::Unchangeable(change.key, why));
        let (old, range) = (key.context(), change.range().map_err(refused)?);
        let new = change.applied_to(old);
        let known = KeyField::VALUES.iter().fold(0, |mask, (_, bit)| mask | bit);
        let moves = range.is_some() || change.sets(KeyField::START_ADDR) || change.sets(KeyField::LEN);
        let objections = [
            (!old.umr_en(), "it was made without umr_en"),
            (pd.is_some_and(|pd| [old.pd(), new.pd()] != [pd; 2]), "it belongs to another protection domain"),
            (self.pds.get(new.pd()).is_none(), "the new protection domain does not exist"),
            (change.has(UMR_NEEDS_FREE_KEY) && !old.free(), "it is not free"),
            (change.has(UMR_NEEDS_LIVE_KEY) && old.free(), "it is free"),
            (change.has(UMR_NEEDS_OWN_KEY) && old.qpn() != self.iommu.serving, "it is not this queue pair's"),
            (change.control.mkey_mask() & !known != 0, "mkey_mask names a field that is not offered"),
            (moves && !key.is_window(), "only a window can be given other memory"),
        ];
        if let Some((_, why)) = objections.into_iter().find(|&(holds, _)| holds) {
            return Err(refused(why));
        }
        key.set_context(new);
        key.details.window = range.unwrap_or(key.details.window);
        self.pds.retain(new.pd());
        self.pds.release(old.pd());
        Ok(())
    }

    /// Frees a key, because a peer's send has named it.
    #[cold]
    pub(crate) fn invalidate(&mut self, pd: u32, key: Mkey) -> Result<(), AccessError> {
        let found = self.keys.get_mut(key.index());
        let found = found.filter(|found| found.context().mkey_7_0() == key.variant());
        let found = found.ok_or(AccessCause::NoSuchKey(key))?;
        let mut context = found.context();
        Err(AccessError::from(match () {
            () if context.pd() != pd => AccessCause::OtherDomain(key),
            () if ![ANY_QPN, self.iommu.serving].contains(&context.qpn()) => AccessCause::OtherQueuePair(key),
            () if !context.en_rinval() => AccessCause::Unchangeable(key, "it was made without en_rinval"),
            () => {
                found.set_context(*context.set_free(true).set_qpn(ANY_QPN));
                return Ok(());
            }
        }))
    }
}
