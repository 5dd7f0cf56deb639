//! Cases 16 and 17: the limits on locked memory, on mappings and on IOVAs.

use std::fs;

use bareverbs::cache::{self, Limits};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use crate::cases::kit::link::{Loopback, register};
use crate::cases::kit::pages::{LEN, Pages, page_size};
use crate::cases::kit::scene::Scene;
use crate::verdict::{Checked, present, refusal, same, skip_unless};

const MIB: usize = 1 << 20;
const LOCKED_LIMIT: u64 = 8 << 20;
const KERNEL_MAPPING_LIMIT: &str = "/sys/module/vfio_iommu_type1/parameters/dma_entry_limit";

/// Opens the device under a limit of 8 MiB: the model's, or else the kernel's.
fn open_limited(scene: &Scene) -> Checked<Loopback> {
    cache::set_limits(Limits::default().bytes(1 << 30));
    if scene.simulated {
        return scene.with("memlock=8MiB")?.open();
    }
    let limit = Rlimit { current: Some(LOCKED_LIMIT), ..getrlimit(Resource::Memlock) };
    skip_unless(setrlimit(Resource::Memlock, limit).is_ok(), "`ulimit -l` is below 8 MiB")?;
    let mut sets = capabilities(None)?;
    sets.effective.remove(CapabilitySet::IPC_LOCK);
    set_capabilities(None, sets)?;
    let opened = bareverbs::Device::open(&scene.device);
    let fits = !matches!(opened, Err(bareverbs::Error::LockedMemory { .. }));
    skip_unless(fits, "this device's firmware alone needs more than 8 MiB")?;
    Loopback::on(&opened?.protection_domain()?)
}

pub fn eviction(scene: &Scene) -> Checked {
    super::monitor()?;
    let mut link = open_limited(scene)?;
    let mut idle = (0..6).map(|_| Pages::private(MIB)).collect::<Checked<Vec<_>>>()?;
    idle.iter_mut().try_for_each(|memory| link.lends_new_bytes(memory, 1))?;
    let before = cache::counters();
    // What the driver has pinned for itself counts too, and may have pushed some out already.
    ensure!(before.idle_bytes > 4 << 20 || before.evictions > 0, "too little is idle: {before:?}");
    link.lends_new_bytes(&mut Pages::private(4 * MIB)?, 2)?;
    ensure!(
        cache::counters().evictions > before.evictions,
        "4 MiB more were pinned, and nothing was evicted"
    );
    Ok(())
}

pub fn too_much(scene: &Scene) -> Checked {
    let (mut link, mut memory) = (open_limited(scene)?, Pages::private(16 * MIB)?);
    link.lends_new_bytes(&mut memory[..MIB], 1)?;
    let message = refusal("a loan of 16 MiB", link.pd.lend(&memory, |_| Ok(())))?.to_string();
    for part in [&(16 * MIB).to_string(), "already", &LOCKED_LIMIT.to_string(), "ulimit -l"] {
        ensure!(message.contains(part), "the error lacks {part:?}: {message}");
    }
    link.lends_new_bytes(&mut memory[..MIB], 2)
}

/// The model refuses an IOVA outside its window, as the kernel does, so any would show as an error.
pub fn few_mappings(scene: &Scene) -> Checked {
    let (mut link, limit) = if scene.simulated {
        (scene.with("mappings=20,iova-bits=39,iova-hole=2MiB+3MiB")?.open()?, 20)
    } else {
        let limit: usize = fs::read_to_string(KERNEL_MAPPING_LIMIT)?.trim().parse()?;
        skip_unless(limit <= 256, &format!("it needs {KERNEL_MAPPING_LIMIT} to be 256 or less"))?;
        (scene.open()?, limit)
    };
    // Every other page, so that no two loans can share a mapping.
    let (page, mut memory) = (page_size(), Pages::private(4 * limit * page_size())?);
    memory.chunks_mut(2 * page).try_for_each(|pair| link.lends_new_bytes(&mut pair[..page], 1))?;
    same("whether entries were evicted", cache::counters().evictions > 0, cache::monitor().is_ok())?;
    link.lends_new_bytes(&mut Pages::private(2 * MIB + LEN)?, 2)?;

    let held: Vec<_> =
        memory.chunks_mut(2 * page).map(|pair| register(&link.pd, &mut pair[..page])).collect();
    let granted = held.iter().flatten().count();
    ensure!((1..limit).contains(&granted), "{granted} registrations were granted under a limit of {limit}");
    let error = present("an error", link.pd.lend(&memory, |_| Ok(())).err())?;
    ensure!(error.to_string().contains("dma_entry_limit"), "the error does not name the limit: {error}");
    drop(held);
    link.lends_new_bytes(&mut memory, 3)
}
