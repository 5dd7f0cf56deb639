//! `bareverbs completions` and `bareverbs man`: the command's help, in the forms that shells and `man` read.

use std::path::PathBuf;

use clap::{Command, ValueHint};
use clap_complete::Shell;

use crate::support::failure::{Failure, Outcome};
use crate::support::output;

#[derive(clap::Args)]
pub struct CompletionsArgs {
    /// The shell that will read them
    shell: Shell,
}

#[derive(clap::Args)]
pub struct ManArgs {
    /// The folder to write the pages to, such as ~/.local/share/man/man1
    #[arg(value_name = "DIR", value_hint = ValueHint::DirPath)]
    folder: PathBuf,
}

pub fn completions(args: &CompletionsArgs, mut command: Command) -> Outcome {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "bareverbs", &mut script);
    output::line(String::from_utf8(script)?.trim_end())
}

pub fn man(args: &ManArgs, command: Command) -> Outcome {
    std::fs::create_dir_all(&args.folder)
        .and_then(|()| clap_mangen::generate_to(command, &args.folder))
        .map_err(|error| Failure::new(format!("cannot write to {}: {error}", args.folder.display())))
}
