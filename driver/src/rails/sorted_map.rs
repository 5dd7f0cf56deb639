//! An ordered map that finds the key which was last asked for with one comparison.

/// For sessions and links, which come and go rarely and are looked up for every message.
pub struct SortedMap<K, V> {
    /// In the order of their keys.
    entries: Vec<(K, V)>,
    /// Only a hint, so it need not follow insertions and removals.
    recent: usize,
}

impl<K: Copy + Ord, V> SortedMap<K, V> {
    pub fn new() -> Self {
        Self { entries: Vec::new(), recent: 0 }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline(never)]
    fn search(&self, key: K) -> Result<usize, usize> {
        self.entries.binary_search_by_key(&key, |entry| entry.0)
    }

    #[inline(always)]
    fn is_recent(&self, key: K) -> bool {
        self.entries.get(self.recent).is_some_and(|entry| entry.0 == key)
    }

    #[inline(always)]
    pub fn get(&self, key: K) -> Option<&V> {
        let index = if self.is_recent(key) { self.recent } else { self.search(key).ok()? };
        Some(&self.entries[index].1)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, key: K) -> Option<&mut V> {
        if !self.is_recent(key) {
            self.recent = self.search(key).ok()?;
        }
        Some(&mut self.entries[self.recent].1)
    }

    pub fn insert(&mut self, key: K, value: V) {
        match self.search(key) {
            Ok(index) => self.entries[index].1 = value,
            Err(index) => self.entries.insert(index, (key, value)),
        }
    }

    pub fn remove(&mut self, key: K) -> Option<V> {
        Some(self.entries.remove(self.search(key).ok()?).1)
    }

    pub fn last_key(&self) -> Option<K> {
        self.entries.last().map(|entry| entry.0)
    }

    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.entries.iter().map(|entry| &entry.1)
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut V> {
        self.entries.iter_mut().map(|entry| &mut entry.1)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn it_agrees_with_a_tree() {
        let (mut table, mut tree, mut dice) =
            (SortedMap::new(), BTreeMap::new(), fastrand::Rng::with_seed(1));
        for value in 0..5000 {
            let key = dice.u8(..8);
            match dice.u8(..4) {
                0 => _ = (table.insert(key, value), tree.insert(key, value)),
                1 => assert_eq!(table.remove(key), tree.remove(&key)),
                2 => assert_eq!(table.get_mut(key), tree.get_mut(&key)),
                _ => assert_eq!(table.get(key), tree.get(&key)),
            }
            assert!(table.values().eq(tree.values()));
        }
    }
}
