//! `sim:strict` catches a buffer that is reused or unmapped too soon, and sleeps when there is nothing to do.
//!
//! The test has this process to itself, so that it can read the log and find the model's thread.
#![allow(unsafe_code, reason = "breaks the raw layer's rules on purpose")]

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, ptr, thread};

use bareverbs::raw::{Data, MemoryKey, Rights, Segment};
use bareverbs::testing::Fabric;
use bareverbs::{Access, Connection, Device, ProtectionDomain, Request, Status};
use bareverbs_tests::{DEADLINE, eventually};

const LEN: usize = 64 << 10;

/// Registers new memory, which is never unmapped unless the caller does it.
fn registered(pd: &ProtectionDomain, protection: i32, rights: Rights) -> (*mut u8, MemoryKey) {
    // SAFETY: the mapping is new.
    unsafe {
        let start =
            libc::mmap(ptr::null_mut(), LEN, protection, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0);
        (start.cast(), pd.register(start.cast(), LEN, rights).unwrap())
    }
}

fn send_first_byte(from: &mut Connection, key: &MemoryKey) {
    let list = [Segment { address: key.address(), len: 1, key: key.key() }];
    // SAFETY: a strict function reaches private memory only through the kernel, and so bears any misuse.
    unsafe { from.post_raw(Request::send(Data::Gather(&list))) }.unwrap();
}

fn a_buffer_that_is_reused_too_soon_shows(pd: &ProtectionDomain) {
    let (mut near, mut far) = pd.loopback().unwrap();
    let (start, key) = registered(pd, libc::PROT_READ | libc::PROT_WRITE, Rights::LOCAL_WRITE);
    // SAFETY: the byte is mapped.
    let set = |value| unsafe { start.write_volatile(value) };
    let late = (0..20).filter(|_| {
        far.receive(pd.buffer(1).unwrap()).unwrap();
        set(1);
        send_first_byte(&mut near, &key);
        // Neither a poll nor a command may do the DMA.
        let early = near.poll();
        near.query().unwrap();
        set(2);
        early.or_else(|| near.wait_timeout(DEADLINE).unwrap()).unwrap();
        far.wait_timeout(DEADLINE).unwrap().unwrap().data() == [2]
    });
    assert!(late.count() > 0, "no send was read late");
}

/// Where the delays end early, they must still outlast what the program does between a post and its polls.
fn it_shows_in_the_midst_of_a_stream_too() {
    const ROUNDS: usize = 100;
    let (mut near, mut far) = Fabric::new().options("strict").pair().unwrap();
    let (start, key) = registered(near.domain(), libc::PROT_READ | libc::PROT_WRITE, Rights::LOCAL_WRITE);
    // SAFETY: the byte is mapped.
    let set = |value| unsafe { start.write_volatile(value) };
    let region = far.domain().region(LEN).unwrap();
    let export = region.export(.., Access::WRITE).unwrap();
    let mut buffers = near.domain().buffers(8, LEN).unwrap();
    let late = (0..ROUNDS).filter(|_| {
        let buffer = far.domain().buffer(1).unwrap();
        far.receive(buffer).unwrap();
        set(1);
        send_first_byte(&mut near, &key);
        let posted = Instant::now();
        while posted.elapsed() < Duration::from_micros(10) {
            std::hint::spin_loop();
        }
        set(2);
        buffers.drain(..).for_each(|buffer| near.write(buffer, export.remote()).unwrap());
        let (began, mut sent, mut arrived) = (Instant::now(), 0, None);
        while sent < 9 || arrived.is_none() {
            assert!(began.elapsed() < DEADLINE);
            if let Some(completion) = near.poll() {
                sent += 1;
                completion.check().unwrap();
                buffers.extend(completion.into_buffer());
            }
            arrived = arrived.or_else(|| far.poll());
        }
        arrived.is_some_and(|message| message.data() == [2])
    });
    let late = late.count();
    assert!(late > ROUNDS / 4, "only {late} of {ROUNDS} sends were read late");
}

/// Returns the words that the explanation must have.
fn a_range_that_has_gone_fails_its_send(pd: &ProtectionDomain) -> [String; 3] {
    let (mut near, _far) = pd.loopback().unwrap();
    // Read-only memory cannot be pinned.
    let (start, key) = registered(pd, libc::PROT_READ, Rights::LOCAL_READ);
    // SAFETY: nothing but the model touches the range again.
    assert_eq!(unsafe { libc::munmap(start.cast(), LEN) }, 0);
    send_first_byte(&mut near, &key);
    assert_eq!(near.wait_timeout(DEADLINE).unwrap_err().status(), Some(Status::LocalProtection));
    [format!("{:x}: send WQE", near.number()), format!("64 KiB at {start:p}"), "unmapped or protected".into()]
}

fn wakes_of_the_model() -> String {
    let statuses = fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path().join("status"));
    let mut statuses = statuses.filter_map(|path| fs::read_to_string(path).ok());
    let status = statuses.find(|status| status.starts_with("Name:\tnicsim\n")).unwrap();
    assert!(status.contains("ctxt_switches"));
    status.lines().filter(|line| line.contains("ctxt_switches") || line.starts_with("State")).collect()
}

#[test]
fn misuse_shows_and_is_explained_and_then_the_model_sleeps() {
    let log = tempfile::NamedTempFile::new().unwrap();
    tracing_subscriber::fmt().with_writer(Arc::new(log.reopen().unwrap())).init();
    it_shows_in_the_midst_of_a_stream_too();
    let spec = format!("sim:delay=50ms,fabric=strict{}", std::process::id());
    let pd = Device::open(spec.as_str()).unwrap().protection_domain().unwrap();

    a_buffer_that_is_reused_too_soon_shows(&pd);
    let words = a_range_that_has_gone_fails_its_send(&pd);
    eventually(&format!("a line has {words:?}"), || {
        fs::read_to_string(log.path())
            .unwrap()
            .lines()
            .any(|line| words.iter().all(|word| line.contains(word)))
    });
    eventually("the model sleeps for 300 ms on end", || {
        let before = wakes_of_the_model();
        thread::sleep(Duration::from_millis(300));
        before.contains("sleeping") && before == wakes_of_the_model()
    });
}
