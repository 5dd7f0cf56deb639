//! Memory of the raw layer that leaves the process while it is registered. `tests/run/verbs/unmaps.c` has more ways.

use std::ffi::CString;
use std::process::Command;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use bareverbs::raw::{MemoryKey, Rights};
use bareverbs::{Access, Remote, Status};
use memmap2::MmapMut;

use crate::support::{Rig, in_child, next, open, rig};

const LEN: usize = 1 << 20;

fn register(rig: &Rig, memory: &mut [u8]) -> MemoryKey {
    let rights = Rights::LOCAL_WRITE.with_remote(Access::READ | Access::WRITE);
    // SAFETY: a simulated device bears the unmap, and no request is outstanding while the bytes are looked at.
    unsafe { rig.domain.register(memory.as_mut_ptr(), memory.len(), rights) }.unwrap()
}

fn all_of(key: &MemoryKey) -> Remote {
    Remote::new(key.address(), LEN as u64, key.key())
}

fn peer_writes(rig: &mut Rig, key: &MemoryKey) {
    let mut bytes = rig.domain.buffer(LEN).unwrap();
    bytes.fill(7);
    rig.alice.write(bytes, all_of(key)).unwrap();
    assert_eq!(next(&mut rig.alice).status(), Status::Success);
}

/// Runs a case on real and on virtual time, each in a child, where no other test maps memory, and where a crash is
/// only a failure.
fn alone(case: impl Fn(&mut Rig)) {
    let mut rig = rig();
    for options in ["", ",virtual"] {
        let passed = in_child(|| {
            rig.domain = open(options);
            (rig.alice, rig.bob) = rig.domain.loopback().unwrap();
            case(&mut rig);
            true
        });
        assert!(passed, "sim{options}");
    }
}

#[test]
fn a_write_to_an_unmapped_region_succeeds_and_a_read_fails() {
    alone(|rig| {
        let (bytes, mut memory) = (rig.domain.buffer(LEN).unwrap(), MmapMut::map_anon(LEN).unwrap());
        let key = register(rig, &mut memory);
        drop(memory);
        rig.alice.write(bytes, all_of(&key)).unwrap();
        let written = next(&mut rig.alice);
        assert_eq!(written.status(), Status::Success);
        rig.alice.read(rig.domain.buffer(LEN).unwrap(), all_of(&key)).unwrap();
        assert_eq!(next(&mut rig.alice).status(), Status::RemoteAccess);
    });
}

#[test]
fn a_write_never_reaches_what_replaced_part_of_a_region() {
    alone(|rig| {
        let mut memory = MmapMut::map_anon(LEN).unwrap();
        let key = register(rig, &mut memory);
        let (kept, replaced) = memory.split_at_mut(LEN / 2);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
        // SAFETY: the range stays mapped, and holds zeros before and after.
        unsafe {
            libc::mmap(
                replaced.as_mut_ptr().cast(),
                LEN / 2,
                libc::PROT_READ | libc::PROT_WRITE,
                flags,
                -1,
                0,
            )
        };
        peer_writes(rig, &key);
        assert!(!kept.contains(&0) && !replaced.contains(&7));
    });
}

#[test]
fn a_write_never_reaches_the_successor_of_a_large_vector() {
    // The C library gives a block of this size a mapping of its own.
    const LARGE: usize = 64 << 20;
    alone(|rig| {
        let mut memory = vec![0; LARGE];
        let key = register(rig, &mut memory[..LEN]);
        drop(memory);
        let successor = vec![0u8; LARGE];
        assert_eq!(successor.as_ptr().addr() as u64, key.address());
        peer_writes(rig, &key);
        assert!(!std::hint::black_box(&successor)[..LEN].contains(&7));
    });
}

/// Builds and loads a C library, and gives its function `run`.
fn load(source: &str, flags: libc::c_int) -> extern "C" fn() -> libc::c_int {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("library.c"), source).unwrap();
    let arguments = ["-shared", "-fPIC", "-fno-builtin", "library.c"];
    assert!(Command::new("cc").args(arguments).current_dir(&folder).status().unwrap().success());
    let path = CString::new(folder.path().join("a.out").to_str().unwrap()).unwrap();
    // SAFETY: the names end in zeros, and each source gives `run` this signature.
    unsafe {
        let library = libc::dlopen(path.as_ptr(), flags);
        assert!(!library.is_null());
        std::mem::transmute(libc::dlsym(library, c"run".as_ptr()))
    }
}

#[test]
fn a_library_keeps_its_own_free() {
    let source =
        "static int freed; void free(void *block) { freed = 1; } int run(void) { free(0); return freed; }";
    alone(|rig| {
        let runs = [libc::RTLD_LAZY, libc::RTLD_NOW].map(|when| load(source, when | libc::RTLD_DEEPBIND));
        let mut memory = [0; 8];
        let _key = register(rig, &mut memory);
        assert_eq!(runs.map(|run| run()), [1, 1]);
    });
}

#[test]
fn a_library_still_recognises_a_pointer_to_free() {
    let source =
        "void free(void *); void (*release)(void *) = free; int run(void) { return release == free; }";
    alone(|rig| {
        let (run, mut memory) = (load(source, libc::RTLD_LAZY), [0; 8]);
        let _key = register(rig, &mut memory);
        assert_eq!(run(), 1);
    });
}

#[test]
fn the_allocator_is_not_wrapped_before_a_raw_registration() {
    static FREE_AT_START: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn record() {
        FREE_AT_START.store((libc::free as *const ()).addr(), Relaxed);
    }
    #[used]
    #[unsafe(link_section = ".init_array")]
    static RECORD: extern "C" fn() = record;
    // SAFETY: the name ends in a zero.
    let free = unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"free".as_ptr()) };
    assert_eq!(FREE_AT_START.load(Relaxed), free.addr());
}
