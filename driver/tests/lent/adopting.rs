//! Adopted memory is used in place, and its owner always comes back.

use bareverbs::{Access, Result, cache};
use memmap2::MmapMut;

use crate::support::{Rig, next, rig};

#[test]
fn a_vec_goes_through_the_queues_and_comes_back() -> Result<()> {
    let Rig { alice, bob, domain, .. } = &mut rig();
    let inbox = vec![0u8; 16];
    let address = inbox.as_ptr();
    bob.receive(domain.adopt(inbox)?)?;
    alice.send(domain.adopt(*b"inline array")?)?;
    next(alice).check()?;
    let buffer = next(bob).into_buffer().unwrap();
    assert_eq!(&*buffer, b"inline array");
    let inbox: Vec<u8> = buffer.into_owner::<Box<[u8]>>().unwrap_err().into_owner().unwrap();
    assert_eq!((inbox.as_ptr(), &inbox[..]), (address, &b"inline array\0\0\0\0"[..]));
    assert!(domain.buffer(1)?.into_owner::<Vec<u8>>().is_err());
    assert_eq!(cache::counters().mappings, 0);
    Ok(())
}

#[test]
fn a_region_keeps_its_owner_while_it_is_exported() -> Result<()> {
    let Rig { alice, domain, .. } = &mut rig();
    let region = domain.adopt_region(MmapMut::map_anon(64).unwrap())?;
    let export = region.export(8.., Access::WRITE)?;
    alice.write(b"peer", export.remote())?;
    next(alice).check()?;
    let region = region.into_owner::<MmapMut>().unwrap_err();
    drop(export);
    assert_eq!(&region.into_owner::<MmapMut>().unwrap()[7..13], b"\0peer\0");
    Ok(())
}

#[test]
fn a_refusal_gives_the_owner_back() {
    let Rig { domain, .. } = &rig();
    let refusal = domain.adopt_region(vec![5u8; 13]).unwrap_err();
    assert!(refusal.to_string().contains("multiples of 8"), "{refusal}");
    assert_eq!(refusal.into_owner(), [5; 13]);
    assert!(domain.adopt(Vec::<u8>::new()).is_err());
    assert_eq!(cache::counters().mappings, 0);
}
