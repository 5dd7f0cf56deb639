//! The MACs that the connection manager has been told, for the GIDs that were used last.

use std::collections::HashMap;

use bareverbs::{Gid, Mac};

/// So many are always kept, and at most twice as many. Any client can add one, before it is accepted.
const KEPT: usize = 1 << 15;

#[derive(Default)]
pub struct Neighbours {
    recent: HashMap<Gid, Mac>,
    /// What was recent when that was last full.
    older: HashMap<Gid, Mac>,
}

impl Neighbours {
    pub fn learn(&mut self, gid: Gid, mac: Mac) {
        self.recent.insert(gid, mac);
        if self.recent.len() >= KEPT {
            self.older = std::mem::take(&mut self.recent);
        }
    }

    pub fn find(&mut self, gid: Gid) -> Option<Mac> {
        let mac = *self.recent.get(&gid).or(self.older.get(&gid))?;
        self.learn(gid, mac);
        Some(mac)
    }
}

#[test]
fn strangers_neither_fill_the_table_nor_displace_a_peer_in_use() {
    let (gid, mac) =
        (|n: usize| Gid((n as u128).to_be_bytes()), |n: usize| Mac::from_ipv4((n as u32).into()));
    let mut table = Neighbours::default();
    for stranger in 0..3 * KEPT {
        table.learn(gid(stranger), mac(stranger));
        if stranger % (KEPT / 2) == 0 {
            assert_eq!(table.find(gid(0)), Some(mac(0)));
        }
    }
    assert!(table.recent.len() + table.older.len() <= 2 * KEPT);
    assert_eq!([1, 3 * KEPT - 1].map(|n| table.find(gid(n))), [None, Some(mac(3 * KEPT - 1))]);
}
