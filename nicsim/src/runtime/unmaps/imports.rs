//! Points the imports of loaded objects at the wrappers.
//!
//! Only an import that leads to the definition which the wrapper calls is changed, so other hooks and allocators stay.
//! No call here waits for a `dlopen`, whose constructors may be waiting for the thread that registers memory.

#![allow(unsafe_code, reason = "reads and changes the dynamic linker's tables")]

use std::ffi::{CStr, c_int, c_void};
use std::ops::Range;
use std::slice;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use libc::{Elf64_Phdr, Elf64_Sym, dl_phdr_info};

use super::calls::{TABLE, Wrapped, can_wrap};
use super::gate::Change;
use super::pages;
use crate::runtime::strict::by_address::page_size;
use crate::runtime::strict::procfs;

const DT_PLTRELSZ: usize = 2;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_RELA: usize = 7;
const DT_RELASZ: usize = 8;
const DT_JMPREL: usize = 23;
const DT_RELACOUNT: usize = 0x6fff_fff9;
const GLOB_DAT: u32 = if cfg!(target_arch = "aarch64") { 1025 } else { 6 };
const JUMP_SLOT: u32 = GLOB_DAT + 1;

#[repr(C)]
struct Relocation {
    offset: usize,
    info: u64,
    _addend: isize,
}

/// `_dl_find_object` of glibc 2.35 and later, which takes no lock and finds only objects that are relocated.
static FIND_OBJECT: AtomicUsize = AtomicUsize::new(0);

/// Redirects `calls` in the object that this code is part of. It runs as that is loaded.
pub(super) fn redirect_own(calls: &[Wrapped]) {
    // SAFETY: the name ends in a zero, and the object that is running is relocated.
    unsafe {
        FIND_OBJECT.store(libc::dlsym(libc::RTLD_NEXT, c"_dl_find_object".as_ptr()).addr(), Relaxed);
        libc::dlerror();
        own().inspect(|object| _ = object.redirect(calls));
    }
}

/// Keeps `dlclose` from unloading this code, to which other objects will lead. Call it before [`redirect_all`].
pub(crate) fn stay_loaded() {
    static DONE: AtomicBool = AtomicBool::new(false);
    if !DONE.swap(true, Relaxed)
        && let Some(Object { name, .. }) = own()
        // SAFETY: the name is the linker's string, which is empty for the program itself.
        && unsafe { *name } != 0
    {
        // SAFETY: as above.
        unsafe { libc::dlopen(name, libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE) };
    }
}

/// Redirects every object, unless none has been loaded since the last time.
pub(super) fn redirect_all() {
    static LOADS_SEEN: AtomicU64 = AtomicU64::new(0);
    let (mut loads, mut all, find) = (0, true, FIND_OBJECT.load(Relaxed));
    for_each_object(&mut |info, _| {
        loads = info.dlpi_adds;
        false
    });
    if loads == LOADS_SEEN.load(Relaxed) || !can_wrap() {
        return;
    }
    let mut may_have_keys = false;
    // SAFETY: the results fit, and the linker unloads nothing during the walk.
    unsafe {
        type Find = unsafe extern "C" fn(usize, *mut [usize; 16]) -> c_int;
        if find == 0 {
            // An older C library leaves no choice. This returns once the loads that were counted have ended.
            libc::dladdr(redirect_all as _, &mut std::mem::zeroed());
        }
        for_each_object(&mut |info, object| {
            let is_relocated = match find {
                0 => info.dlpi_adds == loads,
                _ => std::mem::transmute::<usize, Find>(find)(object.span.start, &mut [0; 16]) == 0,
            };
            if is_relocated {
                may_have_keys |= object.redirect(&TABLE.0)
            } else {
                all = false
            }
            true
        });
    }
    // Unlike an unmap, a key that was given before the redirection concerns later watches too.
    if may_have_keys && procfs::has_protection_keys() {
        let _change = Change::begin();
        pages::note_protection_key();
    }
    if all {
        LOADS_SEEN.store(loads, Relaxed);
    }
}

fn own() -> Option<Object> {
    let mut own = None;
    for_each_object(&mut |_, object| {
        own = Some(object).filter(Object::is_own);
        own.is_none()
    });
    own
}

type Visit<'a> = &'a mut dyn FnMut(&dl_phdr_info, Object) -> bool;

/// Stops when `visit` returns false.
fn for_each_object(mut visit: Visit<'_>) {
    unsafe extern "C" fn call(info: *mut dl_phdr_info, _: usize, visit: *mut c_void) -> c_int {
        // SAFETY: the linker passes a description, and the pointer from below.
        c_int::from(!unsafe { (*visit.cast::<Visit<'_>>())(&*info, Object::of(&*info)) })
    }
    // SAFETY: the pointer outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(call), (&raw mut visit).cast()) };
}

struct Object {
    name: *const libc::c_char,
    base: usize,
    span: Range<usize>,
    dynamic: Option<usize>,
    /// What the linker has made read-only.
    sealed: Range<usize>,
}

impl Object {
    /// # Safety
    /// The description is the linker's.
    unsafe fn of(info: &dl_phdr_info) -> Self {
        // SAFETY: the caller's promise.
        let headers: &[Elf64_Phdr] = unsafe { slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
        let (base, page) = (info.dlpi_addr as usize, page_size());
        let segments = |kind| {
            let found = headers.iter().filter(move |header| header.p_type == kind);
            found.map(|header| {
                base + header.p_vaddr as usize..base + (header.p_vaddr + header.p_memsz) as usize
            })
        };
        let sealed = segments(libc::PT_GNU_RELRO).next().unwrap_or_default();
        Self {
            name: info.dlpi_name,
            base,
            span: segments(libc::PT_LOAD).reduce(|first, last| first.start..last.end).unwrap_or_default(),
            dynamic: segments(libc::PT_DYNAMIC).next().map(|segment| segment.start),
            sealed: sealed.start & !(page - 1)..sealed.end & !(page - 1),
        }
    }

    fn is_own(&self) -> bool {
        self.span.contains(&(redirect_own as *const ()).addr())
    }

    /// Says whether the object imports `pkey_mprotect`.
    ///
    /// # Safety
    /// The object is relocated, and stays loaded.
    unsafe fn redirect(&self, calls: &[Wrapped]) -> bool {
        let Some(dynamic) = self.dynamic.filter(|_| can_wrap()) else { return false };
        let mut gives_keys = false;
        // SAFETY: the tables are those by which the linker relocated the object.
        unsafe {
            let entries = (0..).map(|index| (dynamic as *const [usize; 2]).add(index).read());
            let entries = entries.take_while(|&[tag, _]| tag != 0);
            let value =
                |wanted| entries.clone().find(|&[tag, _]| tag == wanted).map_or(0, |[_, value]| value);
            // Some linkers add the base to these, and some do not.
            let address =
                |tag| if self.span.contains(&value(tag)) { value(tag) } else { self.base + value(tag) };
            let table = |tag, size, skip| {
                let start = address(tag) as *const Relocation;
                (skip..value(size) / size_of::<Relocation>()).map(move |index| &*start.add(index))
            };
            let (symbols, names) = (address(DT_SYMTAB) as *const Elf64_Sym, address(DT_STRTAB));
            let relocations =
                table(DT_RELA, DT_RELASZ, value(DT_RELACOUNT)).chain(table(DT_JMPREL, DT_PLTRELSZ, 0));
            for relocation in relocations.filter(|entry| matches!(entry.info as u32, GLOB_DAT | JUMP_SLOT)) {
                let symbol = &*symbols.add((relocation.info >> 32) as usize);
                let name = CStr::from_ptr((names + symbol.st_name as usize) as _);
                let Some(call) = calls.iter().find(|call| call.name == name) else { continue };
                gives_keys |= name == c"pkey_mprotect";
                let is_allocator = [c"free", c"realloc"].contains(&name);
                // Such a slot is also the function's address, and C libraries compare pointers with these two.
                if is_allocator && relocation.info as u32 == GLOB_DAT && !self.is_own() {
                    continue;
                }
                let slot = AtomicUsize::from_ptr((self.base + relocation.offset) as _);
                let target = slot.load(Relaxed);
                let is_unbound = symbol.st_shndx == 0 && self.span.contains(&target);
                // After `RTLD_DEEPBIND` an import may yet be bound to another allocator.
                if Some(target) == call.next() || is_unbound && !is_allocator && call.is_default.load(Relaxed)
                {
                    self.store(slot, call.wrapper.addr());
                }
            }
        }
        gives_keys
    }

    fn store(&self, slot: &AtomicUsize, value: usize) {
        /// Two threads must not open and seal one page at once.
        static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
        let _turn = TURN.lock();
        // SAFETY: the pages end as the linker left them, and can be read all the while.
        let protect =
            |rights| unsafe { libc::mprotect(self.sealed.start as _, self.sealed.len(), rights) } == 0;
        if !self.sealed.contains(&slot.as_ptr().addr()) {
            slot.store(value, Relaxed);
        } else if protect(libc::PROT_READ | libc::PROT_WRITE) {
            slot.store(value, Relaxed);
            protect(libc::PROT_READ);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;
    use crate::runtime::unmaps::Watch;

    unsafe extern "C" {
        fn pkey_mprotect(start: *mut c_void, len: usize, rights: c_int, key: c_int) -> c_int;
    }

    /// It needs a process of its own, in which no watch has begun.
    #[test]
    fn a_protection_key_from_before_the_first_watch_ends_direct_copies() {
        const ALONE: &str = "NICSIM_TEST_IS_ALONE";
        if std::env::var_os(ALONE).is_none() {
            let mut again = Command::new(std::env::current_exe().unwrap());
            let output = again.arg(std::thread::current().name().unwrap()).env(ALONE, "1").output().unwrap();
            let said = String::from_utf8_lossy(&output.stdout);
            return assert!(said.contains("ok. 1 passed"), "{said}");
        }
        let mut page = memmap2::MmapMut::map_anon(pages::PAGE).unwrap();
        let (start, len) = (page.as_mut_ptr(), page.len());
        // SAFETY: the page is this test's, and keeps its rights.
        let has_key = unsafe {
            let rights = libc::PROT_READ | libc::PROT_WRITE;
            // This makes the import. It is wrapped from the start, as another object's is not, so the key goes round it.
            pkey_mprotect(start.cast(), len, rights, -1);
            let key = libc::syscall(libc::SYS_pkey_alloc, 0usize, 0usize);
            key > 0 && libc::syscall(libc::SYS_pkey_mprotect, start, len, rights, key) == 0
        };
        let watch = Watch::new(start.addr()..start.addr() + len).unwrap();
        assert_eq!(watch.since.pass(start.addr(), len, true).is_none(), has_key);
    }
}
