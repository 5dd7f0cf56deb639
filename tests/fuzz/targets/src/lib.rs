//! The fuzz targets. Each reads its input as a list of steps: things that a driver or a peer would rightly do to a
//! live, connected function, with damage. So even random bytes get past the outer checks.

mod card;
mod commands;
mod exchange;
mod frames;
mod input;
mod memory;
mod mirror;
mod ring;
mod vfio_user;
mod work;
mod wqes;

use self::input::Input;

/// One way in for bad input.
#[derive(Clone, Copy)]
pub struct Target(fn(&mut Input) -> usize);

impl Target {
    /// Runs one input, and counts the work that completed well in spite of it. It panics at a bug.
    pub fn run(self, input: &[u8]) -> usize {
        self.0(&mut Input::new(input))
    }
}

/// The target of this name.
pub fn find(name: &str) -> Option<Target> {
    Some(Target(match name {
        "frames" => frames::run,
        "wqes" => wqes::run,
        "commands" => commands::run,
        "ring" => ring::run,
        "exchange" => exchange::run,
        "vfio_user" => vfio_user::run,
        _ => return None,
    }))
}
