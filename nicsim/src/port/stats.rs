//! What a function has counted, by name.

/// A function's counters, and how often its fault rules have fired.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The counters of the port, its queue pairs and its link.
    pub counters: Vec<(String, u64)>,
    /// Each rule that applies to the function.
    pub faults: Vec<(String, u64)>,
}

impl Stats {
    /// The counter with this name, such as `bad_icrc`.
    pub fn counter(&self, name: &str) -> Option<u64> {
        self.counters.iter().find(|(known, _)| known == name).map(|&(_, value)| value)
    }

    pub(crate) fn add<'a>(&mut self, counters: impl IntoIterator<Item = (&'a str, u64)>) {
        self.counters.extend(counters.into_iter().map(|(name, value)| (name.to_owned(), value)));
    }
}
