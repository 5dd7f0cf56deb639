//! A loan serves every operation, and its end stops the device.

use std::panic::{AssertUnwindSafe, catch_unwind};

use bareverbs::{Access, Result, Status, cache};

use crate::support::{Rig, next, rig};

#[test]
fn a_loan_is_sent_received_written_and_read() -> Result<()> {
    static TEXT: &[u8] = b"from a page that cannot be written";
    let Rig { alice, bob, domain, .. } = &mut rig();
    let (mut stack, mut heap) = ([0; 40], vec![0; 9000]);
    domain.lend_mut(&mut stack[3..], |inbox| {
        bob.receive(inbox.buffer()?)?;
        domain.lend(TEXT, |text| {
            alice.send(text.slice(7..)?.buffer()?)?;
            next(alice).check()
        })?;
        let (arrived, mut word) = (next(bob), [0; 4]);
        assert_eq!((arrived.byte_len(), arrived.data()), (TEXT.len() - 7, &[][..]));
        inbox.read(0, &mut word)?;
        assert_eq!(&word, b"page");
        Ok(())
    })?;
    assert_eq!(&stack[3..][..TEXT.len() - 7], &TEXT[7..]);

    domain.lend_mut(&mut heap, |heap| {
        let remote = heap.slice(4090..4100)?.export(Access::READ | Access::WRITE)?;
        heap.write(0, b"0123456789")?;
        alice.write(heap.slice(..10)?.buffer()?, remote)?;
        next(alice).check()?;
        alice.read(heap.slice(8995..)?.buffer()?, remote.slice(5..)?)?;
        next(alice).check()
    })?;
    assert_eq!((&heap[4089..4101], &heap[8994..]), (&b"\x000123456789\0"[..], &b"\x0056789"[..]));
    Ok(())
}

#[test]
fn a_receive_that_outlives_its_loan_changes_nothing() -> Result<()> {
    for panics in [false, true] {
        let Rig { alice, bob, domain, .. } = &mut rig();
        let mut inbox = vec![0; 64];
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            domain.lend_mut(&mut inbox, |inbox| {
                bob.receive(inbox.buffer()?)?;
                assert!(!panics, "on purpose");
                Ok(())
            })
        }));
        assert_eq!(outcome.is_err(), panics);
        // A new loan of the same bytes does not revive it.
        domain.lend_mut(&mut inbox, |again| {
            drop(again.buffer()?);
            alice.send(b"too late")?;
            assert_eq!(next(bob).status(), Status::LocalProtection);
            Ok(())
        })?;
        assert_eq!(inbox, [0; 64]);
    }
    Ok(())
}

#[test]
fn a_buffer_or_an_export_that_escapes_is_dead() -> Result<()> {
    let Rig { alice, domain, .. } = &mut rig();
    let mut memory = vec![1; 64];
    let (mut buffer, remote) =
        domain.lend_mut(&mut memory, |loan| Ok((loan.buffer()?, loan.export(Access::WRITE)?)))?;
    assert!(buffer.is_empty() && buffer.set(b"x").unwrap_err().to_string().contains("loan"));
    alice.write(b"stale", remote)?;
    assert_eq!(next(alice).status(), Status::RemoteAccess);

    let (mut carol, mut dave) = domain.loopback()?;
    dave.receive(domain.buffer(64)?)?;
    carol.send(buffer)?;
    assert_eq!(next(&mut carol).status(), Status::LocalProtection);
    assert_eq!(memory, [1; 64]);
    Ok(())
}

#[test]
fn a_shared_borrow_cannot_be_written() -> Result<()> {
    let Rig { alice, bob, domain, .. } = &mut rig();
    let mut memory = vec![0; 64];
    // It leaves a key that writes in the cache.
    domain.lend_mut(&mut memory, |loan| loan.buffer().map(drop))?;
    domain.lend(&memory, |loan| {
        assert!(loan.export(Access::WRITE).is_err() && loan.export(Access::ATOMIC).is_err());
        assert!(
            loan.write(0, b"x").is_err() && loan.read(64, &mut [0]).is_err() && loan.slice(..65).is_err()
        );
        bob.receive(loan.buffer()?)?;
        alice.send(b"unwelcome")?;
        assert_eq!(next(bob).status(), Status::LocalProtection);
        Ok(())
    })?;
    assert_eq!(memory, [0; 64]);
    Ok(())
}

#[test]
fn an_empty_loan_sends_an_empty_message() -> Result<()> {
    let Rig { alice, bob, domain, .. } = &mut rig();
    bob.receive(domain.buffer(8)?)?;
    domain.lend(&[], |nothing| {
        assert_eq!(cache::counters().mappings, 0);
        alice.send(nothing.buffer()?)?;
        next(alice).check()
    })?;
    assert_eq!(next(bob).byte_len(), 0);
    Ok(())
}

#[test]
fn a_completion_counts_the_bytes_of_a_loan() -> Result<()> {
    let Rig { alice, domain, .. } = &mut rig();
    let export = domain.region(64)?.export(.., Access::READ | Access::WRITE)?;
    domain.lend(b"lent bytes", |loan| {
        let mut part = [0; 4];
        loan.slice(5..)?.read(1, &mut part)?;
        alice.write(loan.buffer()?, export.remote())?;
        assert_eq!((next(alice).byte_len(), &part), (10, b"ytes"));
        Ok(())
    })?;
    domain.lend_mut(&mut [0; 24], |loan| {
        alice.read(loan.buffer()?, export.remote())?;
        assert_eq!(next(alice).byte_len(), 24);
        Ok(())
    })
}
