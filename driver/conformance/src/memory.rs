//! Payloads that show any misplaced byte, and peer-accessible memory that shows any stray write.

use bareverbs::{Access, Buffer, Export, ProtectionDomain, Region, Remote};

use crate::verdict::{Checked, same};

/// Bytes that differ with the seed, and do not repeat at any packet or page size.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len.next_multiple_of(8)];
    let mut state = seed as u64 + 1;
    for word in bytes.as_chunks_mut().0 {
        state = (state ^ state >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(1);
        *word = state.to_be_bytes();
    }
    bytes.truncate(len);
    bytes
}

#[track_caller]
pub fn same_bytes(what: &str, found: &[u8], expected: &[u8]) -> Checked {
    if found == expected {
        return Ok(());
    }
    same(&format!("the length of {what}"), found.len(), expected.len())?;
    let at = found.iter().zip(expected).take_while(|(a, b)| a == b).count();
    same(&format!("byte {at} of {what}"), found[at], expected[at])
}

#[track_caller]
pub fn filled(pd: &ProtectionDomain, bytes: &[u8]) -> Checked<Buffer> {
    let mut buffer = pd.buffer(bytes.len())?;
    buffer.set(bytes)?;
    Ok(buffer)
}

/// An exported window in the middle of a region, beside a copy of what the whole region should hold.
pub struct Target {
    pub region: Region,
    pub export: Export,
    expected: Vec<u8>,
}

impl Target {
    /// Bytes on each side of the window. They put its start 8 bytes before a page boundary.
    pub const GUARD: usize = 4088;

    #[track_caller]
    pub fn new(pd: &ProtectionDomain, len: usize, access: Access) -> Checked<Self> {
        let expected = pattern(!len >> 1, len + 2 * Self::GUARD);
        let region = pd.region(expected.len())?;
        region.write(0, &expected)?;
        let export = region.export(Self::GUARD..Self::GUARD + len, access)?;
        Ok(Self { region, export, expected })
    }

    pub fn remote(&self) -> Remote {
        self.export.remote()
    }

    /// The window from `offset` on, under the window's key, whether or not it lies inside.
    pub fn at(&self, offset: isize, len: usize) -> Remote {
        let window = self.remote();
        Remote::new(window.address().wrapping_add_signed(offset as i64), len as _, window.key())
    }

    /// What the window should hold. Change it to match each write that should land.
    pub fn expected(&mut self) -> &mut [u8] {
        let end = self.expected.len() - Self::GUARD;
        &mut self.expected[Self::GUARD..end]
    }

    /// Accepts whatever the window holds: an operation that fails may have done part of its work.
    #[track_caller]
    pub fn forgive_window(&mut self) -> Checked {
        Ok(self.region.clone().read(Self::GUARD, self.expected())?)
    }

    #[track_caller]
    pub fn verify(&self) -> Checked {
        let mut found = vec![0; self.expected.len()];
        self.region.read(0, &mut found)?;
        same_bytes(&format!("the region, whose window starts at {},", Self::GUARD), &found, &self.expected)
    }
}
