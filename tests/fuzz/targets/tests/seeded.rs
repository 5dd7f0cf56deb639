//! Runs each fuzz target on seeded random input, so that none can rot, or stop reaching what it is for.

use bareverbs_fuzz_targets::Reached;

const SEEDS: usize = 100;
const KEYS: Reached = Reached::WINDOW_BIND
    .union(Reached::WINDOW_ACCESS)
    .union(Reached::INVALIDATION)
    .union(Reached::KEY_CHANGE)
    .union(Reached::REGISTRATION)
    .union(Reached::PAGE_ACCESS)
    .union(Reached::FETCHED_LIST);

fn exercise(name: &str, aims: Reached) {
    let target = bareverbs_fuzz_targets::find(name).unwrap();
    let run = |seed| {
        println!("seed {seed}");
        let mut input = [0; 600];
        fastrand::Rng::with_seed(seed as u64).fill(&mut input);
        target.run(&input)
    };
    let runs: Vec<_> = (0..SEEDS).map(run).collect();
    for (what, aim) in (aims | Reached::WORK).iter_names() {
        let count = runs.iter().filter(|reached| reached.contains(aim)).count();
        println!("{name}: {count} of {SEEDS} inputs reached {what}");
        assert!(count >= if aim == Reached::WORK { SEEDS / 5 } else { 1 }, "too few reached {what}");
    }
}

macro_rules! targets {
    ($($name:ident: $aims:expr,)*) => {$(
        #[test]
        fn $name() {
            exercise(stringify!($name), $aims);
        }
    )*};
}

targets! {
    frames: KEYS | Reached::XRC,
    wqes: KEYS | Reached::XRC | Reached::RESIZE,
    commands: Reached::WINDOW_BIND | Reached::KEY_CHANGE | Reached::XRC | Reached::RESIZE,
    ethernet: Reached::SEGMENTATION | Reached::RSS | Reached::MULTICAST | Reached::CHANGED_COMMAND,
    neighbours: Reached::CHANGED_DISCOVERY,
    ring: Reached::WORK,
    exchange: Reached::WORK,
    handshakes: Reached::WORK,
    vfio_user: Reached::WORK,
    link: Reached::UDP_LINK | Reached::UNIX_LINK,
    faults: Reached::PLAN_REFUSED | Reached::RULE_FIRED,
}
