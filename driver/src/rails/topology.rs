//! Which NUMA node each core is on, and how far apart the nodes are.

use std::ops::RangeInclusive;

use crate::host::Host;

/// What Linux gives for a node's distance from itself. A rail on no known node counts as this near.
const LOCAL: u32 = 10;

pub struct Topology {
    /// In the order of their numbers.
    nodes: Vec<Node>,
}

struct Node {
    number: u32,
    cores: Vec<RangeInclusive<u32>>,
    /// To each node, in the same order.
    distances: Vec<u32>,
}

/// Reads a list such as `0-3,8`.
fn ranges(list: &str) -> Vec<RangeInclusive<u32>> {
    let range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    list.trim().split(',').filter_map(range).collect()
}

impl Topology {
    /// A host whose sysfs says nothing has one node.
    pub fn of(host: &Host) -> Self {
        let read = |name: String| {
            std::fs::read_to_string(host.path("sys/devices/system/node").join(name)).unwrap_or_default()
        };
        let node = |number| Node {
            number,
            cores: ranges(&read(format!("node{number}/cpulist"))),
            distances: read(format!("node{number}/distance"))
                .split_whitespace()
                .flat_map(str::parse)
                .collect(),
        };
        Self { nodes: ranges(&read("online".into())).into_iter().flatten().map(node).collect() }
    }

    /// The place in the list of the calling thread's node.
    #[expect(unsafe_code, reason = "a system call")]
    #[inline]
    pub fn here(&self) -> usize {
        if self.nodes.len() < 2 {
            return 0;
        }
        // SAFETY: it takes no arguments and touches no memory.
        let core = unsafe { libc::sched_getcpu() } as u32;
        self.nodes.iter().position(|node| node.cores.iter().any(|cores| cores.contains(&core))).unwrap_or(0)
    }

    /// From a place that [`here`](Self::here) gave to the node with this number.
    pub fn distance(&self, from: usize, to: Option<u32>) -> u32 {
        let to = to.and_then(|number| self.nodes.iter().position(|node| node.number == number));
        to.and_then(|to| self.nodes.get(from)?.distances.get(to).copied()).unwrap_or(LOCAL)
    }
}
