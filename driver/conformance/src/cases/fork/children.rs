//! Cases 2 to 5: what a child can do with the memory and the handles that it inherits.

use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use bareverbs::fork::{self, Policy, Protection};
use bareverbs::{Buffer, Device, Error, ProtectionDomain};
use procfs_core::process::MMapPath;

use crate::cases::kit::child::Child;
use crate::cases::kit::link::{Loopback, register};
use crate::cases::kit::pages::{LEN, PRIVATE, Pages, READ_WRITE, fill, page_size};
use crate::cases::kit::scene::Scene;
use crate::cases::kit::{log, procfs};
use crate::memory::{pattern, same_bytes};
use crate::verdict::{Checked, for_each, joined, present, refusal, same};

/// Allocates, writes and frees blocks of many sizes.
fn churn(rounds: usize) {
    let mut blocks = vec![Vec::new(); 61];
    for round in 0..rounds {
        blocks[round * 7 % 61] = black_box(vec![1u8; 16 << (round % 15)]);
    }
}

pub fn half_a_page(scene: &Scene) -> Checked {
    let (mut link, page) = (scene.open()?, page_size());
    // Where the page has to be hidden it must not be the heap's, which the C library reads before it can be restored.
    let hidden = fork::status().small_pages != Protection::KernelCopies;
    let (mut heap, mut mapped) = (vec![0; 2 * page], Pages::private(page)?);
    let aligned = heap.as_ptr().align_offset(page);
    let whole = if hidden { &mut mapped[..] } else { &mut heap[aligned..][..page] };
    let key = register(&link.pd, &mut whole[..page / 2])?;
    for round in 0..2 {
        let written = fill(whole, round);
        let child = Child::asleep(|| {
            churn(100);
            same_bytes("the child's page", whole, &written)
        })?;
        link.carries_new_bytes(&key, &mut whole[..page / 2], 9)?;
        child.finish()?;
    }
    if hidden {
        same("the count of warnings", log::count(&["WARN bareverbs", &format!("{:p}", whole.as_ptr())]), 1)
    } else {
        log::is_quiet()
    }
}

pub fn workers(scene: &Scene) -> Checked {
    let mut link = scene.open()?;
    let (buffer, on_heap) = (link.pd.buffer(LEN)?, Box::new(0));
    let work = || {
        churn(scene.repeats(5000));
        Ok(())
    };
    let workers = (0..8).map(|_| Child::start(work)).collect::<Checked<Vec<_>>>()?;
    link.lends_new_bytes(&mut Pages::private(LEN)?, 1)?;
    workers.into_iter().try_for_each(Child::finish)?;

    ensure!(!procfs::marks(&buffer)?.contains(&false), "the driver's buffer is not marked");
    let ours = [(&raw const *on_heap).addr(), (&raw const on_heap).addr()];
    for mapping in procfs::mappings()?.into_iter().filter(|mapping| mapping.marked) {
        let named = matches!(mapping.path, MMapPath::Heap | MMapPath::Stack);
        ensure!(!named && !ours.iter().any(|at| mapping.range.contains(at)), "{mapping:x?} is marked");
    }
    Ok(())
}

pub fn idle_vector(scene: &Scene) -> Checked {
    let mut link = scene.open()?;
    for_each("policy", [Policy::Auto, Policy::Hide, Policy::Off], |policy| {
        fork::set_policy(policy)?;
        let mut vector = vec![0; 5000];
        link.lends_new_bytes(&mut vector, 1)?;
        let child = Child::asleep(|| same_bytes("the child's vector", &vector, &pattern(1, 5000)))?;
        link.lends_new_bytes(&mut vector, 2)?;
        child.finish()
    })
}

/// What each child of [`many`] does with its copy of the parent's handles.
fn inherit((mut link, buffer, address): (Loopback, Buffer, *mut u8)) -> Checked {
    let errors: [Error; 4] = [
        refusal("a check of the device", link.pd.device().check())?,
        refusal("a new buffer", link.pd.buffer(8))?,
        refusal("a loan", link.pd.lend(b"child", |_| Ok(())))?,
        refusal("a send", link.near.qp.send(b"child"))?.into(),
    ];
    for error in errors {
        ensure!(error.to_string().contains("belongs to the parent"), "an old handle said: {error}");
    }
    // This usually lands where the parent has its buffer.
    let mut own = Pages::map(address, LEN, READ_WRITE, PRIVATE, -1)?;
    drop((link, buffer));
    Loopback::on(&Device::open("sim")?.protection_domain()?)?.lends_new_bytes(&mut own[..4096], 3)
}

fn keep_registering(pd: &ProtectionDomain, stop: &AtomicBool) -> Checked {
    loop {
        let mut pages = Pages::private(LEN)?;
        drop(register(pd, &mut pages)?);
        pd.lend(&pages, |_| Ok(()))?;
        if stop.load(Ordering::Relaxed) {
            return Ok(());
        }
        thread::sleep(Duration::from_millis(1));
    }
}

pub fn many(scene: &Scene) -> Checked {
    let link = scene.open()?;
    let (pd, mut buffer, stop) = (link.pd.clone(), link.pd.buffer(LEN)?, AtomicBool::new(false));
    let address = buffer.as_mut_ptr();
    let mut handles = Some((link, buffer, address));
    thread::scope(|scope| {
        let threads = [(); 2].map(|()| scope.spawn(|| keep_registering(&pd, &stop)));
        let forked = for_each("fork", 0..scene.repeats(1000), |_| {
            Child::start(|| inherit(present("the handles", handles.take())?))?.finish()
        });
        stop.store(true, Ordering::Relaxed);
        threads.into_iter().try_for_each(joined).and(forked)
    })?;
    present("the handles", handles)?.0.lends_new_bytes(&mut Pages::private(LEN)?, 4)
}
