//! What a key allows.

use std::fmt;

use hwmodel::context::Mkc;

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Rights: u8 {
        const LOCAL_READ = 1;
        const LOCAL_WRITE = 2;
        const REMOTE_READ = 4;
        const REMOTE_WRITE = 8;
        const ATOMIC = 16;
    }
}

impl Rights {
    pub(super) fn granted_by(context: &Mkc) -> Self {
        let mut rights = Self::empty();
        rights.set(Self::LOCAL_READ, context.lr());
        rights.set(Self::LOCAL_WRITE, context.lw());
        rights.set(Self::REMOTE_READ, context.rr());
        rights.set(Self::REMOTE_WRITE, context.rw());
        rights.set(Self::ATOMIC, context.a());
        rights
    }
}

impl fmt::Display for Rights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
