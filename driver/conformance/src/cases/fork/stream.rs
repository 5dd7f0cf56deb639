//! Case 1: the parent rewrites a registered buffer while a child shares its pages.

use std::os::unix::process::CommandExt;
use std::process::Command;

use bareverbs::fork::{self, Policy};
use bareverbs::raw::MemoryKey;

use crate::cases::kit::child::Child;
use crate::cases::kit::link::{Loopback, register};
use crate::cases::kit::log;
use crate::cases::kit::pages::{HUGE, HUGE_PAGE, LEN, Pages, fill, need_huge_pages, static_buffer};
use crate::cases::kit::procfs::with_real_pin;
use crate::cases::kit::scene::Scene;
use crate::memory::same_bytes;
use crate::rig::eventually;
use crate::verdict::{Checked, for_each, same, skip_unless};

const SENDS: usize = 128;

/// Which bytes arrived after the fork.
#[derive(Debug, PartialEq)]
enum Seen {
    New,
    Stale,
}

fn stream_across_fork(
    scene: &Scene,
    link: &mut Loopback,
    key: &MemoryKey,
    buffer: &mut [u8],
) -> Checked<Seen> {
    let mut stream = |buffer: &[u8]| -> Checked<Vec<u8>> {
        let first = link.carry(key, buffer)?;
        for _ in 1..scene.repeats(SENDS) {
            same_bytes("a later message", &link.carry(key, buffer)?, &first)?;
        }
        Ok(first)
    };
    let old = fill(buffer, 1);
    same_bytes("the message before the fork", &stream(buffer)?, &old)?;
    let child = Child::asleep(|| Err(Command::new("true").exec().into()))?;
    let new = fill(buffer, 2);
    let arrived = stream(buffer)?;
    child.finish()?;
    if arrived == old {
        return Ok(Seen::Stale);
    }
    same_bytes("the message after the fork", &arrived, &new).map(|()| Seen::New)
}

/// The first round runs on the defaults.
fn protected(scene: &Scene, buffer: &mut [u8]) -> Checked {
    let mut link = scene.open()?;
    for_each("policy", [None, Some(Policy::Hide)], |policy| {
        let key = register(&link.pd, buffer)?;
        policy.map_or(Ok(()), fork::set_policy)?;
        same("what arrived", stream_across_fork(scene, &mut link, &key, buffer)?, Seen::New)
    })?;
    log::is_quiet()
}

fn unprotected(scene: &Scene, link: &mut Loopback, buffer: &mut [u8]) -> Checked<Seen> {
    fork::set_policy(Policy::Off)?;
    let key = with_real_pin(buffer.len(), || register(&link.pd, buffer))?;
    stream_across_fork(scene, link, &key, buffer)
}

/// A fork may need a second, to copy the first.
fn huge_page() -> Checked<Pages> {
    need_huge_pages(2)?;
    Pages::anonymous(HUGE_PAGE, HUGE)
}

pub fn from_static(scene: &Scene) -> Checked {
    protected(scene, static_buffer())
}

pub fn from_huge_page(scene: &Scene) -> Checked {
    protected(scene, &mut huge_page()?[..LEN])
}

pub fn stale_on_legacy_kernel(scene: &Scene) -> Checked {
    let (mut link, buffer) = (scene.legacy()?.open()?, static_buffer());
    same("what arrived", unprotected(scene, &mut link, buffer)?, Seen::Stale)?;
    let (queue_pair, region) = (format!("{:x}:", link.near.qp.number()), format!("at {:p}", buffer.as_ptr()));
    eventually(|| same("the count of explanations", log::count(&[&queue_pair, &region, "a fork took"]), 1))
}

pub fn stale_on_huge_page(scene: &Scene) -> Checked {
    let mut page = huge_page()?;
    let seen = unprotected(scene, &mut scene.open()?, &mut page[..LEN])?;
    skip_unless(seen == Seen::Stale, "this kernel copies pinned huge pages for the child, so none goes stale")
}
