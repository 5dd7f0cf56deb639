//! The order in which idle entries were last used.

#[derive(Clone, Copy, Default)]
struct Link {
    older: usize,
    newer: usize,
}

/// A circular list. Link 0 joins its ends, and entry `id` has link `id + 1`.
pub(super) struct Lru(Vec<Link>);

impl Lru {
    pub(super) const fn new() -> Self {
        Self(Vec::new())
    }

    /// Makes room for `id`, so that pushing it need not.
    pub(super) fn reserve(&mut self, id: usize) {
        self.0.resize(self.0.len().max(id + 2), Link::default());
    }

    #[inline(always)]
    pub(super) fn push(&mut self, id: usize) {
        let links = self.0.as_mut_slice();
        let older = std::mem::replace(&mut links[0].older, id + 1);
        links[id + 1] = Link { older, newer: 0 };
        links[older].newer = id + 1;
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, id: usize) {
        let links = self.0.as_mut_slice();
        let Link { older, newer } = links[id + 1];
        links[older].newer = newer;
        links[newer].older = older;
    }

    pub(super) fn oldest(&self) -> Option<usize> {
        self.0.first()?.newer.checked_sub(1)
    }
}
