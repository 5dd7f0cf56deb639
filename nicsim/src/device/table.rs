//! A table of objects with large, scattered ids, so that a driver which assumes small ones fails.

use std::collections::VecDeque;

/// Ids are slots times this, modulo a power of two, which one multiplication undoes.
const SCATTER: u32 = 0x9e37_79b1;
const GATHER: u32 = 0x0e8b_2f51;
const _: () = assert!(SCATTER.wrapping_mul(GATHER) == 1);

/// Low ids have special meanings: the management queue pairs, the terminator key, the init segment's pages.
const FIRST_ID: u32 = 16;
/// A freed id is not used again until this many others have been freed, so that a stale one is usually caught.
const QUARANTINE: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TableError {
    Missing,
    /// This many other objects refer to it.
    InUse(u32),
}

/// An id, with its place in a table worked out.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Handle {
    pub(crate) id: u32,
    slot: u32,
}

struct Entry<T> {
    value: T,
    users: u32,
}

pub(crate) struct Table<T> {
    slots: Vec<Option<Entry<T>>>,
    mask: u32,
    salt: u32,
    free: VecDeque<u32>,
    len: usize,
    limit: usize,
    quarantine: usize,
}

impl<T> Table<T> {
    /// A table of up to 2^`log_limit` objects with ids of `id_bits` bits.
    pub(crate) fn new(id_bits: u8, log_limit: u8, salt: u32) -> Self {
        let mask = (1 << id_bits) - 1;
        Self {
            slots: Vec::new(),
            mask,
            salt,
            free: VecDeque::new(),
            len: 0,
            limit: 1 << log_limit,
            quarantine: QUARANTINE,
        }
    }

    /// Has a freed id used again without a rest, if `at_once`.
    pub(crate) fn reusing(self, at_once: bool) -> Self {
        Self { quarantine: if at_once { 1 } else { QUARANTINE }, ..self }
    }

    /// Starts so many slots on, so that it shares no id with a smaller table of the same salt.
    pub(crate) fn after(self, slots: u32) -> Self {
        Self { salt: self.salt.wrapping_add(slots.wrapping_mul(SCATTER)), ..self }
    }

    #[inline(always)]
    fn slot(&self, id: u32) -> usize {
        if id > self.mask {
            usize::MAX
        } else {
            (id.wrapping_sub(self.salt).wrapping_mul(GATHER) & self.mask) as usize
        }
    }

    fn id(&self, slot: usize) -> u32 {
        (slot as u32).wrapping_mul(SCATTER).wrapping_add(self.salt) & self.mask
    }

    fn unused_id(&mut self) -> Option<u32> {
        while self.free.len() < self.quarantine && self.slots.len() <= self.mask as usize {
            let id = self.id(self.slots.len());
            self.slots.push(None);
            if (FIRST_ID..self.mask).contains(&id) {
                return Some(id);
            }
        }
        self.free.pop_front()
    }

    /// Adds the object that `make` builds from its id. `None` if the table is full.
    pub(crate) fn insert(&mut self, make: impl FnOnce(u32) -> T) -> Option<u32> {
        let id = (self.len < self.limit).then(|| self.unused_id())??;
        let slot = self.slot(id);
        self.slots[slot] = Some(Entry { value: make(id), users: 0 });
        self.len += 1;
        Some(id)
    }

    pub(crate) fn remove(&mut self, id: u32) -> Result<T, TableError> {
        let slot = self.slot(id);
        let entry = self.slots.get_mut(slot).ok_or(TableError::Missing)?;
        match entry.take_if(|entry| entry.users == 0) {
            Some(Entry { value, .. }) => {
                self.free.push_back(id);
                self.len -= 1;
                Ok(value)
            }
            None => Err(entry.as_ref().map_or(TableError::Missing, |entry| TableError::InUse(entry.users))),
        }
    }

    pub(crate) fn clear(&mut self) {
        self.slots.clear();
        self.free.clear();
        self.len = 0;
    }

    #[inline(always)]
    pub(crate) fn get(&self, id: u32) -> Option<&T> {
        Some(&self.slots.get(self.slot(id))?.as_ref()?.value)
    }

    #[inline(always)]
    fn entry(&mut self, id: u32) -> Option<&mut Entry<T>> {
        let slot = self.slot(id);
        self.slots.get_mut(slot)?.as_mut()
    }

    #[inline(always)]
    pub(crate) fn get_mut(&mut self, id: u32) -> Option<&mut T> {
        Some(&mut self.entry(id)?.value)
    }

    #[inline(always)]
    pub(crate) fn handle(&self, id: u32) -> Handle {
        Handle { id, slot: self.slot(id) as u32 }
    }

    #[inline(always)]
    pub(crate) fn at(&mut self, handle: Handle) -> Option<&mut T> {
        Some(&mut self.slots.get_mut(handle.slot as usize)?.as_mut()?.value)
    }

    /// Counts one more object that refers to `id`, which cannot be removed until that is released.
    pub(crate) fn retain(&mut self, id: u32) {
        if let Some(entry) = self.entry(id) {
            entry.users += 1;
        }
    }

    pub(crate) fn release(&mut self, id: u32) {
        if let Some(entry) = self.entry(id) {
            entry.users -= 1;
        }
    }

    pub(crate) fn is_in_use(&mut self, id: u32) -> bool {
        self.entry(id).is_some_and(|entry| entry.users > 0)
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.slots.iter_mut().flatten().map(|entry| &mut entry.value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_table_has_distinct_ids_and_none_is_special() {
        let mut table = Table::new(8, 8, 77);
        let mut ids: Vec<u32> = std::iter::from_fn(|| table.insert(|id| id)).collect();
        assert!(ids.iter().all(|&id| table.get(id) == Some(&id)));
        ids.sort_unstable();
        assert_eq!(ids, (16..255).collect::<Vec<_>>());
    }

    #[test]
    fn a_table_that_starts_further_on_shares_no_id() {
        let (mut first, mut second) = (Table::new(12, 9, 5), Table::new(12, 9, 5).after(1024));
        while first.insert(drop).is_some() {}
        assert!(std::iter::from_fn(|| second.insert(drop)).all(|id| first.get(id).is_none()));
    }

    #[test]
    fn an_object_in_use_stays_and_a_freed_id_rests() {
        let mut table = Table::new(24, 4, 1);
        let id = table.insert(|_| ()).unwrap();
        table.retain(id);
        assert_eq!(table.remove(id), Err(TableError::InUse(1)));
        table.release(id);
        assert_eq!(table.remove(id), Ok(()));
        assert_eq!(table.remove(id), Err(TableError::Missing));
        assert_ne!(table.insert(|_| ()), Some(id));
    }
}
