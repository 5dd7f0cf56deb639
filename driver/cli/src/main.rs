//! The `bareverbs` command.

fn main() {}
