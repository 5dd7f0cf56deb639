//! Points the imports of loaded objects at the wrappers.
//!
//! Only an import that leads to the definition which the wrapper calls is changed, so other hooks and allocators stay.

#![allow(unsafe_code, reason = "reads and changes the dynamic linker's tables")]

use std::ffi::{CStr, CString, c_int, c_void};
use std::ops::Range;
use std::ptr::null;
use std::slice;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use libc::{Elf64_Phdr, Elf64_Sym, dl_phdr_info};

use super::calls::{TABLE, Wrapped, can_wrap};
use crate::runtime::strict::by_address::page_size;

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

/// Redirects `calls` in the object that this code is part of.
pub(super) fn redirect_own(calls: &[Wrapped]) {
    for_each_object(&mut |info| {
        // SAFETY: the linker describes the object, which is relocated if it is the one that is running.
        unsafe {
            let object = Object::of(info);
            if object.is_own() {
                object.redirect(calls, &[libc::RTLD_DEFAULT]);
            }
        }
        true
    });
}

/// Redirects every object, unless none has been loaded since the last time.
pub(super) fn redirect_all() {
    static LOADS_SEEN: AtomicU64 = AtomicU64::new(0);
    let (mut loads, mut objects) = (0, Vec::<(Option<CString>, Object)>::new());
    for_each_object(&mut |info| {
        loads = info.dlpi_adds;
        let is_new = loads != LOADS_SEEN.load(Relaxed) && can_wrap();
        // SAFETY: the linker describes the object, and its name is a string. The program's own is empty.
        objects.extend(is_new.then(|| unsafe {
            let name = CStr::from_ptr(info.dlpi_name);
            ((!name.is_empty()).then(|| name.to_owned()), Object::of(info))
        }));
        is_new
    });
    for (name, object) in objects {
        // SAFETY: opening an object waits until it is relocated, and keeps it loaded. The first field of a handle
        // is the object's base.
        unsafe {
            let open = |name| libc::dlopen(name, libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            let handle = open(name.as_deref().map_or(null(), CStr::as_ptr));
            if !handle.is_null() && handle.cast::<usize>().read() == object.base {
                // The linker looks in the program's scope first, or after `RTLD_DEEPBIND` in the object's.
                object.redirect(&TABLE.0, &[open(null()), handle]);
            }
            // This object is never closed, since the others now lead to it.
            if !handle.is_null() && !object.is_own() {
                libc::dlclose(handle);
            }
            libc::dlerror();
        }
    }
    LOADS_SEEN.store(loads, Relaxed);
}

/// Stops when `visit` returns false.
fn for_each_object(mut visit: &mut dyn FnMut(&dl_phdr_info) -> bool) {
    unsafe extern "C" fn call(info: *mut dl_phdr_info, _: usize, visit: *mut c_void) -> c_int {
        // SAFETY: the linker passes a description, and the pointer from below.
        c_int::from(!unsafe { (*visit.cast::<&mut dyn FnMut(&dl_phdr_info) -> bool>())(&*info) })
    }
    // SAFETY: the pointer outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(call), (&raw mut visit).cast()) };
}

struct Object {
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
            base,
            span: segments(libc::PT_LOAD).reduce(|first, last| first.start..last.end).unwrap_or_default(),
            dynamic: segments(libc::PT_DYNAMIC).next().map(|segment| segment.start),
            sealed: sealed.start & !(page - 1)..sealed.end & !(page - 1),
        }
    }

    fn is_own(&self) -> bool {
        self.span.contains(&(redirect_own as *const ()).addr())
    }

    /// An import that is not bound yet is changed only if all of `scopes` give the definition that the wrapper calls.
    ///
    /// # Safety
    /// The object is relocated and stays loaded, and `scopes` are handles for `dlsym`.
    unsafe fn redirect(&self, calls: &[Wrapped], scopes: &[*mut c_void]) {
        let Some(dynamic) = self.dynamic.filter(|_| can_wrap()) else { return };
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
                // Such a slot is also the function's address, and C libraries compare pointers with these two.
                if relocation.info as u32 == GLOB_DAT
                    && [c"free", c"realloc"].contains(&name)
                    && !self.is_own()
                {
                    continue;
                }
                let slot = AtomicUsize::from_ptr((self.base + relocation.offset) as _);
                let (target, is_next) = (slot.load(Relaxed), |address| Some(address) == call.next());
                let may_be_unbound = self.span.contains(&target) && target != call.wrapper.addr();
                let finds_next = |&scope| is_next(libc::dlsym(scope, name.as_ptr()).addr());
                if is_next(target) || may_be_unbound && scopes.iter().all(finds_next) {
                    self.store(slot, call.wrapper.addr());
                }
            }
        }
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
