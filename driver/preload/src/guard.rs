//! The edge of every exported function: errors become `errno` values, and panics stop here.
//!
//! A thread that is cancelled must not unwind through these functions, or the process aborts. So blocking calls wait
//! outside them.

use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{io, ptr};

/// A positive `errno` value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub c_int);

pub type Result<T = (), E = Errno> = std::result::Result<T, E>;

impl Errno {
    pub const INVALID: Self = Self(libc::EINVAL);
    pub const UNSUPPORTED: Self = Self(libc::EOPNOTSUPP);

    pub fn last() -> Self {
        io::Error::last_os_error().into()
    }

    /// Stores the value in `errno`, and returns it.
    pub fn set(self) -> c_int {
        // SAFETY: libc gives the address of this thread's own `errno`.
        unsafe { *libc::__errno_location() = self.0 };
        self.0
    }

    /// Fails with this value unless `condition` holds.
    #[inline]
    pub fn unless(self, condition: bool) -> Result {
        if condition { Ok(()) } else { Err(self) }
    }
}

impl From<io::Error> for Errno {
    fn from(error: io::Error) -> Self {
        Self(error.raw_os_error().unwrap_or(libc::EIO))
    }
}

/// Runs `work`. If it fails, sets `errno`; a panic is `EIO`.
#[inline]
pub fn catch<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or(Err(Errno(libc::EIO))).inspect_err(|errno| _ = errno.set())
}

/// For functions that return 0, or the `errno` value.
#[inline]
pub fn status(work: impl FnOnce() -> Result) -> c_int {
    catch(work).err().map_or(0, |errno| errno.0)
}

/// For functions that return 0, or -1.
#[inline]
pub fn minus_one(work: impl FnOnce() -> Result) -> c_int {
    catch(work).map_or(-1, |()| 0)
}

/// For functions that return an object, or null.
#[inline]
pub fn pointer<T>(work: impl FnOnce() -> Result<*mut T>) -> *mut T {
    catch(work).unwrap_or(ptr::null_mut())
}

/// Exports functions that fail with `EOPNOTSUPP` as the named guard does. They declare no arguments, which C's
/// calling conventions allow of a function that reads none.
macro_rules! refuse {
    ($guard:ident -> $returns:ty: $($name:ident),+ $(,)?) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $returns {
            tracing::debug!(concat!(stringify!($name), " is not supported"));
            $crate::guard::$guard(|| Err($crate::guard::Errno::UNSUPPORTED))
        }
    )+};
}
pub(crate) use refuse;
