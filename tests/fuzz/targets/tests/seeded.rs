//! Runs each fuzz target on seeded random input, so that none can rot, or stop reaching a connected function.

const SEEDS: u64 = 100;

fn exercise(name: &str) {
    let target = bareverbs_fuzz_targets::find(name).unwrap();
    let reached = (0..SEEDS).filter(|&seed| {
        println!("seed {seed}");
        let mut input = [0; 400];
        fastrand::Rng::with_seed(seed).fill(&mut input);
        target.run(&input) > 0
    });
    let reached = reached.count() as u64;
    assert!(reached >= SEEDS / 5, "only {reached} of {SEEDS} inputs completed any work");
}

macro_rules! targets {
    ($($name:ident),*) => {$(
        #[test]
        fn $name() {
            exercise(stringify!($name));
        }
    )*};
}

targets!(frames, wqes, commands, ring, exchange, vfio_user);
