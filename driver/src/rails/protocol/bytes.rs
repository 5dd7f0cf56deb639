//! A copy of a frame or a message, which needs no allocation if it is short.

use std::ops::Deref;

/// Enough for a header and 15 bytes.
const INLINE: usize = 48;

/// Aligned, so that a move reads the words as they were written.
#[derive(Clone, Debug)]
#[repr(align(8))]
pub struct Inline([u8; INLINE]);

#[derive(Clone, Debug)]
pub enum Bytes {
    Short(u32, Inline),
    Long(Box<[u8]>),
}

impl From<&[u8]> for Bytes {
    #[inline(always)]
    fn from(bytes: &[u8]) -> Self {
        let mut inline = Inline([0; _]);
        let Some(room) = inline.0.get_mut(..bytes.len()) else { return Self::Long(bytes.into()) };
        room.copy_from_slice(bytes);
        Self::Short(bytes.len() as u32, inline)
    }
}

impl Deref for Bytes {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Short(len, inline) => &inline.0[..*len as usize],
            Self::Long(bytes) => bytes,
        }
    }
}
